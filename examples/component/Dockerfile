# Our tokenizer's image has the libraries that the example needs, its user, its ports and its health check.
ARG BASE=localhost/vlmesh-tokenizer:latest
FROM ${BASE}
COPY chatml_tokenizer.py /opt/
ENTRYPOINT ["python", "/opt/chatml_tokenizer.py"]
