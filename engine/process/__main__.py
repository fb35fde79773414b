"""The engine's own process, where no Kafka or HTTP thread competes for the interpreter."""

import gc
import sys

from .loop import serve

if __name__ == "__main__":
    # Importing torch makes a million objects that stay. Looking through them takes seconds.
    gc.disable()
    from ..models.loader import load_engine
    from ..pooling.loader import load_pooling_engine

    gc.freeze()
    gc.enable()
    serve(int(sys.argv[1]), lambda s: load_pooling_engine(s) if s.pooling else load_engine(s))
