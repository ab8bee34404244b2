"""The experiments of docs/accuracy.md. Run one as `python -m experiments.NAME DATA_FOLDER`."""
