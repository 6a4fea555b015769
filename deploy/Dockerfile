# BASE is any image with Python 3.11 to 3.14. For pretrained encoders, add minilm to EXTRAS.
ARG BASE=python:3.12-slim

FROM $BASE AS build
ARG EXTRAS=avro,parquet
COPY pyproject.toml requirements.lock README.md /source/
COPY goalstream /source/goalstream
COPY models /source/models
COPY streams /source/streams
RUN python3 -m venv /opt/goalstream \
    && /opt/goalstream/bin/pip install --no-cache-dir -c /source/requirements.lock "/source[$EXTRAS]"

FROM $BASE
RUN useradd --system --uid 10001 --home-dir /tmp goalstream && install -d -o goalstream /data
COPY --from=build /opt/goalstream /opt/goalstream
USER 10001
# The image runs read-only, so caches, such as that of a downloaded encoder, go to /tmp.
ENV PATH=/opt/goalstream/bin:$PATH HOME=/tmp
ENTRYPOINT ["goalstream"]
CMD ["--help"]
