# CPU, or GPUs that exchange through the host:  docker build -f infra/Dockerfile -t clickmill .
# GPUs with NCCL: add  --build-arg BASE=nvidia/cuda:13.2.1-devel-ubuntu24.04 --build-arg HOROVOD=--nccl
ARG BASE=ubuntu:24.04
FROM ${BASE}
ARG HOROVOD=

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ make openjdk-25-jre-headless python3-pip \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home clickmill

USER 10001
WORKDIR /home/clickmill
ENV PATH=/home/clickmill/venv/bin:$PATH
COPY .python-version infra/requirements.txt infra/uv.sh infra/system.sh ./
RUN bash uv.sh venv --seed venv && pip install --no-cache-dir --no-deps -r requirements.txt
COPY --chown=10001 . source
RUN pip install --no-cache-dir --no-deps ./source \
    && clickmill build-horovod ${HOROVOD:+"$HOROVOD"}
CMD ["clickmill", "--help"]
