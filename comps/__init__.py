"""vlmesh serves vision-language models, cut into pipeline stages, as a mesh of small services."""

__version__ = "0.1.0"
