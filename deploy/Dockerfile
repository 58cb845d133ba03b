# From the repository's root: docker build --file deploy/Dockerfile --tag tensorway:0.1.0 .
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=etcd
COPY . /source
RUN python -m venv /opt/tensorway \
    && /opt/tensorway/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM ${BASE}
RUN useradd --uid 7411 --user-group --create-home tensorway
COPY --from=build /opt/tensorway /opt/tensorway
ENV PATH=/opt/tensorway/bin:${PATH}
COPY deploy/entrypoint.sh /usr/local/bin/entrypoint.sh
USER 7411:7411
EXPOSE 7411 7412
ENTRYPOINT ["entrypoint.sh"]
CMD ["serve"]
