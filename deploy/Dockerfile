# From the repository's root:  docker build -f deploy/Dockerfile -t kvconductor .
FROM python:3.14-slim-bookworm AS python

FROM rust:1.100-bookworm AS build
COPY --from=python /usr/local /usr/local
RUN ldconfig && python -m venv /opt/kvconductor
WORKDIR /src
COPY . .
RUN /opt/kvconductor/bin/pip install --no-cache-dir ".[etcd]"

FROM python
COPY --from=build /opt/kvconductor /opt/kvconductor
RUN install -d -o 10001 -g 10001 /var/lib/kvconductor /var/cache/kvconductor
ENV PATH=/opt/kvconductor/bin:$PATH \
    KVCONDUCTOR_HOST=0.0.0.0 \
    KVCONDUCTOR_GATEWAY_HOST=0.0.0.0 \
    HF_HOME=/var/cache/kvconductor \
    KVCONDUCTOR_STATE_DIR=/var/lib/kvconductor
USER 10001:10001
VOLUME /var/lib/kvconductor
EXPOSE 8080 13333
ENTRYPOINT ["kvconductor"]
CMD ["serve"]
