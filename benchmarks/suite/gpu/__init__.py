"""The steps of `make gpu-check`. They import only what a bare GPU machine and the kit have."""
