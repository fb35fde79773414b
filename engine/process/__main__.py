"""The engine's own process, where no Kafka or HTTP thread competes for the interpreter."""

import sys

from ..models.loader import load_engine
from .loop import serve

if __name__ == "__main__":
    serve(int(sys.argv[1]), load_engine)
