FROM python:3.15-slim AS build
ARG EXTRAS="--extra server --extra kafka --extra fit"
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY src src
RUN python -m pip install --quiet uv \
    && python -m uv export --quiet --frozen --no-dev --no-emit-project $EXTRAS --output-file requirements.txt \
    && python -m venv --without-pip /opt/feedloom \
    && python -m uv pip install --python /opt/feedloom --compile-bytecode --requirements requirements.txt \
    && python -m uv pip install --python /opt/feedloom --compile-bytecode --no-deps .
RUN /opt/feedloom/bin/feedloom compile

FROM python:3.15-slim
# LightGBM, which refits use, needs OpenMP.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home feedloom
COPY --from=build /opt/feedloom /opt/feedloom
# The home directory holds the catalogue's snapshot, and the kernels if this CPU is not of the build machine's model.
ENV PATH=/opt/feedloom/bin:$PATH HOME=/home/feedloom
USER 10001:10001
WORKDIR /home/feedloom
EXPOSE 8000
ENTRYPOINT ["feedloom"]
CMD ["serve", "--host", "0.0.0.0"]
