# See docs/deployment.md.
FROM python:3.11-slim-bookworm

# g++ builds the CPU kernels. It stays, because Triton needs a compiler on a GPU.
# The fonts stand in for those that a PDF names and does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ fonts-dejavu-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /usr/src/mmcore
ARG PIP_EXTRA_INDEX_URL

# Torch has a layer of its own, which a change to the source leaves in the cache.
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch

COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY core core
COPY kernels kernels
COPY plugins plugins
RUN pip install --no-cache-dir --constraint constraints.txt . ./plugins/*/

RUN useradd --create-home --user-group --uid 1000 mmcore && install -d -o mmcore -g mmcore /cache
USER 1000
WORKDIR /home/mmcore
ENV HF_HOME=/cache MMCORE_CACHE_DIR=/cache/mmcore

EXPOSE 8000
HEALTHCHECK --start-period=15m --timeout=10s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["mmcore", "serve", "--host", "0.0.0.0"]
