# From the repository's root:
#   docker buildx build --platform linux/amd64,linux/arm64 -f deploy/Dockerfile -t memtrace:0.1.0 .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package memtrace-cli --package memtrace-daemon
RUN deploy/with-libraries /image target/release/memtrace target/release/memtraced

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["memtraced"]
