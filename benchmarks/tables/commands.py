"""Tables of benchmarks/commands.py and benchmarks/compare_real.py."""

from tables import Table, load


def answers() -> Table:
    times = load("commands.json")
    rows = [[f"`{command.removeprefix('-c ')}`", f"{seconds:.2f}"] for command, seconds in times.items()]
    return [["Command", "Seconds"], *rows]


def comparisons() -> Table:
    header = [
        "Sample",
        "Images",
        "Frozen",
        "`auto`",
        "Its gain",
        "Fewest errors",
        "Recommended",
        "Gap to Python",
    ]
    rows = []
    for sample, found in load("compare_real.json").items():
        by_name, best = {entry["method"]: entry for entry in found["methods"]}, found["methods"][0]
        gaps = [abs(e["error"] - e["error_in_python"]) for e in found["methods"] if "error_in_python" in e]
        rows.append(
            [
                sample,
                f"{found['samples']:,}",
                *(f"{100 * by_name[name]['error']:.1f}" for name in ("source", "auto")),
                " to ".join(f"{100 * by_name['auto'][end]:+.1f}" for end in ("gain_low", "gain_high")),
                f"`{best['method']}`, {100 * best['error']:.1f}",
                f"`{found['recommended']}`" if found["recommended"] else "No change",
                f"{100 * max(gaps):.2f}" if gaps else "–",
            ]
        )
    return [header, *rows]
