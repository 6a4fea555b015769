FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY models models
COPY streams streams
RUN python -m venv /opt/goalstream && /opt/goalstream/bin/pip install --no-cache-dir -c requirements.lock .

FROM python:3.12-slim
COPY --from=build /opt/goalstream /opt/goalstream
RUN useradd --system --uid 10001 goalstream && install -d -o goalstream /data
USER 10001
ENV PATH=/opt/goalstream/bin:$PATH
ENTRYPOINT ["goalstream"]
CMD ["--help"]
