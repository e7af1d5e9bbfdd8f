def check():
    """The stream is mostly class 0."""
    for name in ("adapter", "corrector", "averaged"):
        assert globals()[name].prior[0] > 0.5
    assert globals()["own"].model[-1].bias[0] > globals()["model"][-1].bias[0]
