# docker build --target cpu|mxnet-cu112|torch -t rn50 .
# Any base must have apt. That of mxnet-cu112 must have CUDA 11.2 to 11.8 with nvcc, cuDNN 8 and NCCL.
ARG CPU_BASE=python:3.14-slim
ARG MXNET_BASE=nvidia/cuda:11.8.0-cudnn8-devel-ubuntu22.04
ARG TORCH_BASE=nvidia/cuda:13.0.1-base-ubuntu24.04

FROM ${MXNET_BASE} AS mxnet-cu112
COPY . /opt/rn50
RUN /opt/rn50/scripts/setup_image.sh mxnet-cu112
# Without `video`, DALI gets no hardware JPEG decoder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV PATH=/opt/rn50/.venv/bin:$PATH
WORKDIR /results
CMD ["rn50", "doctor"]

FROM ${TORCH_BASE} AS torch
COPY . /opt/rn50
ARG TORCH_CUDA=13
RUN /opt/rn50/scripts/setup_image.sh torch
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV PATH=/opt/rn50/.venv/bin:$PATH
WORKDIR /results
CMD ["rn50", "doctor"]

FROM ${CPU_BASE} AS cpu
COPY . /opt/rn50
RUN /opt/rn50/scripts/setup_image.sh mxnet
ENV PATH=/opt/rn50/.venv/bin:$PATH
WORKDIR /results
CMD ["/opt/rn50/scripts/demo.sh"]
