# Build it with a release folder as the context: docker build -f Containerfile -t aac-sidecar:VERSION dist
ARG BASE=debian:12-slim
FROM ${BASE} AS unpack
COPY install.sh checksums.txt aac-sidecar_*_linux_*64.tar.gz /release/
RUN sh /release/install.sh --prefix /unpacked \
 && mkdir -p /image/etc/aac /image/var/lib/aac /image/tmp /image/licenses \
 && cp /unpacked/bin/aac-sidecar /image/ \
 && cp /unpacked/lib/aac-sidecar/releases/*/LICENSE /unpacked/lib/aac-sidecar/releases/*/*.txt /image/licenses/ \
 && cp /usr/share/doc/libc6/copyright /image/licenses/glibc.txt \
 && ldd /image/aac-sidecar | grep -o '/[^ ]*' | xargs cp --parents -t /image \
 && chown 65532:65532 /image/var/lib/aac \
 && chmod 700 /image/var/lib/aac \
 && chmod 1777 /image/tmp

FROM scratch
COPY --from=unpack /image/ /
USER 65532:65532
EXPOSE 9443
ENTRYPOINT ["/aac-sidecar"]
