FROM python:3.12-slim

# The CPU kernels and Triton's launchers are compiled at start-up, for the machine that runs them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the image, so it gets a layer that a change to the source leaves alone.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch transformers
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[otel,s3]' && rm -rf /src

RUN useradd --create-home --uid 1000 fairlane \
    && install -d -o fairlane /data /files /home/fairlane/.cache
USER fairlane
ENV FAIRLANE_DATA_DIR=/data
EXPOSE 8000
ENTRYPOINT ["fairlane"]
CMD ["serve"]
