import toys

val = toys.VAL
x, y = toys.labelled(40, seed=7)
names = [f"frame-{row}.jpg" for row in range(40)]
truth = dict(zip(names, y.tolist(), strict=True))


def check():
    assert globals()["adapter"].signals["labels"] == 10
    assert globals()["low"] < globals()["high"]
