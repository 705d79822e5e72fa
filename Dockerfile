FROM rust:1.95-slim-bookworm AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ make pkg-config libssl-dev zlib1g-dev libcurl4-openssl-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --locked --path crates/outboxd --root /out

# It keeps a shell, which `password_command` and `token_command` need.
FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libssl3 zlib1g \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin outboxd
COPY --from=build /out/bin/outboxd /usr/local/bin/outboxd
USER 10001:10001
# Every command finds outboxd.toml here.
WORKDIR /etc/outboxd
EXPOSE 9464
ENTRYPOINT ["outboxd"]
CMD ["run"]
