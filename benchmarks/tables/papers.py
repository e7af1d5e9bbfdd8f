"""The tables of docs/results.md, from benchmarks/results/papers.csv and the published figures."""

from statistics import fmean

from tables import Table, load, spread

USUAL = {"model": "c10", "shift": "sinusoidal", "ssl": "none", "ods": "none", "update_first": False}
OPEN = {"shift": "open_world", "corruption": "all", "gamma": 10}
STREAMS = ("none", "fog")

# Error % without and with OFU: Wu et al., NeurIPS 2024; ResNet-18, clean, sinusoidal, τ = 100.
OLS = [
    ("FTFWH", "ftfwh", "11.9 → 7.33"),
    ("FTH", "fth", "12.04 → 8.0"),
    ("ROGD", "rogd", "13.65 → 10.8"),
    ("ATLAS", "atlas", "12.18 → 10.1"),
    ("UOGD", "uogd", "11.54 → 8.35"),
    ("FLH-FTL", "flhftl", "12.02 → 7.45"),
]
LOSSES = [
    ("Rotation", "rotation", {}, "12.02 → 7.45"),
    ("Entropy", "entropy", {"model": "c10-entropy"}, "11.63 → 7.04"),
    ("MoCo", "moco", {"model": "c10-moco"}, "6.45 → 5.15"),
    ("Rotation, Bernoulli shift", "rotation", {"shift": "bernoulli"}, ""),
]
OFU = {"method": "flhftl", "ssl": "rotation", "tau": 100}
ABLATIONS = [
    ("True marginal, frozen features (Equation 5, right)", {"method": "oracle"}),
    ("True marginal, updated features (Equation 5, left)", OFU | {"method": "oracle"}),
    ("FLH-FTL", {"method": "flhftl"}),
    ("FLH-FTL, update first", {"method": "flhftl", "update_first": True}),
    ("FLH-FTL + OFU", OFU),
    ("FLH-FTL + OFU, update first", OFU | {"update_first": True}),
    ("FLH-FTL + OFU + pseudo-labels", OFU | {"method": "self_training"}),
    ("FLH-FTL + OFU + true labels (oracle)", OFU | {"method": "oracle_labels"}),
    ("`auto`", {"method": "auto"}),
]
# Accuracy %: Zhou et al.'s slides; CIFAR-10-C. Table 2 at γ = 10 and γ = 2, then the ablations at γ = 10.
ODS = [
    ("Frozen", {"method": "source"}, "55.77", "56.41"),
    ("BN", {"method": "bn"}, "60.68", "78.33"),
    ("Tent", {"method": "tent"}, "56.18", "68.85"),
    ("EATA", {"method": "eata"}, "53.88", "79.35"),
    ("LAME, on batch statistics", {"method": "lame"}, "68.16", "78.96"),
    ("CoTTA", {"method": "cotta"}, "60.58", "81.81"),
    ("NOTE, converted", {"method": "note"}, "77.18", "78.81"),
    ("ODS, over that NOTE", {"method": "note", "ods": "do"}, "80.67", "81.13"),
    ("`auto`", {"method": "auto"}, "", ""),
]
MODULES = [
    ("Tent", {"method": "tent"}, "56.18"),
    ("Tent + tracker", {"method": "tent", "ods": "tracker"}, "58.95"),
    ("Tent + tracker + DO", {"method": "tent", "ods": "do"}, "66.03"),
    ("NOTE", {"method": "note"}, "77.18"),
    ("NOTE + tracker", {"method": "note", "ods": "tracker"}, "77.20"),
    ("NOTE + tracker + SO", {"method": "note", "ods": "so"}, "79.50"),
    ("NOTE + tracker + DO", {"method": "note", "ods": "do"}, "80.67"),
    ("NOTE + LAME", {"method": "note_lame"}, "78.43"),
    ("`auto`", {"method": "auto"}, ""),
]


class Runs:
    def __init__(self) -> None:
        self.rows = load("papers.csv")

    def values(self, column: str = "error", **wanted: object) -> dict[str, float]:
        """One value a seed."""
        found = [
            (row["seed"], float(row[column]))
            for row in self.rows
            if row[column] and all(row[key] == str(value) for key, value in (USUAL | wanted).items())
        ]
        if len(dict(found)) < len(found):
            raise ValueError(f"Runs with other settings are mixed in among those with {wanted}.")
        return dict(found)

    def error(self, **wanted: object) -> str:
        return spread([100 * value for value in self.values(**wanted).values()])

    def accuracy(self, **wanted: object) -> str:
        return spread([100 * (1 - value) for value in self.values(**OPEN | wanted).values()])

    def gain(self, **wanted: object) -> str:
        """From rotation updates, paired by seed."""
        before, after = self.values(**wanted), self.values(**wanted, ssl="rotation", tau=100)
        return spread([100 * (before[seed] - after[seed]) for seed in after if seed in before], "+")

    def frozen(self, **wanted: object) -> str:
        """From its own run, or else from a run that scored it too."""
        scored = self.values("source_error", method="flhftl", **wanted) | self.values(
            method="source", **wanted
        )
        return spread([100 * value for value in scored.values()])


def ols() -> Table:
    runs = Runs()
    rows = [["Error %", "Clean", "+ OFU", "Gain", "Fog", "+ OFU", "Gain", "Published, clean"]]
    alone = [("`auto`", "auto", ""), ("True marginal (oracle)", "oracle", "")]
    for title, method, published in [("Frozen; OFU alone", "source", ""), *OLS, *alone]:
        cells = []
        for corruption in STREAMS:
            run = {"method": method, "corruption": corruption}
            updated = [runs.error(**run, ssl="rotation", tau=100), runs.gain(**run)]
            cells += [runs.error(**run), *(["", ""] if method in ("auto", "oracle") else updated)]
        rows.append([title, *cells, published])
    return rows


def losses() -> Table:
    runs = Runs()
    rows = [["Error %", "Images", "Frozen", "FLH-FTL", "+ OFU", "`auto`", "Published"]]
    for corruption in STREAMS:
        for title, ssl, setting, published in LOSSES:
            run, clean = {**setting, "corruption": corruption, "seed": 0}, corruption == "none"
            methods = [{"method": "flhftl"}, OFU | {"ssl": ssl}, {"method": "auto"}]
            cells = [runs.frozen(**run), *(runs.error(**run, **method) for method in methods)]
            rows.append([title, "clean" if clean else "fog", *cells, published if clean else ""])
    return rows


def ablations() -> Table:
    runs = Runs()
    rows = [[title, *(runs.error(**run, corruption=c, seed=0) for c in STREAMS)] for title, run in ABLATIONS]
    return [["Error %", "Clean", "Fog"], *rows]


def ods() -> Table:
    runs = Runs()
    rows = [["Accuracy %", "γ = 10", "Published", "γ = 2", "Published", "KL at γ = 10"]]
    for title, run, at_10, at_2 in ODS:
        divergences = runs.values("marginal_kl", **OPEN, **run).values()
        kl = f"{fmean(divergences):.2f}" if divergences else "–"
        rows.append([title, runs.accuracy(**run), at_10, runs.accuracy(**run, gamma=2), at_2, kl])
    return rows


def modules() -> Table:
    runs = Runs()
    rows = [[title, runs.accuracy(**run, seed=0), published] for title, run, published in MODULES]
    return [["Accuracy %", "γ = 10", "Published"], *rows]
