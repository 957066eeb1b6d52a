"""The result of `bench` as text. It holds nothing that the JSON does not."""

from typing import Any

from ...tables import table


def report(result: dict[str, Any]) -> str:
    ranks = f"tp={result['tp']}"
    if not result["communication"]:
        ranks = f"one rank's share of {result['tp']}, without communication"
    heading = (
        f"{result['device']}; {ranks}; {result['dtype']}; batch {result['batch']}\n"
        f"copy {result['copy_bytes_per_second'] / 1e9:.1f} GB/s and "
        f"matmul {result['matmul_flops_per_second'] / 1e12:.3g} TFLOP/s a rank; "
        "train is forward and backward\n\n"
    )
    tables = []
    if result["results"]:
        tables.append(_work_table(result["results"]))
    if result["transports"]:
        tables.append(_transport_table(result["transports"]))
    if result["scaling"]:
        tables.append(_scaling_table(result["scaling"]))
    return heading + "\n\n".join(tables)


def _work_table(results: list[dict[str, Any]]) -> str:
    rows = [["work", "tokens", "median ms", "quartiles", "floor ms", "ratio"]]
    for result in results:
        low, high = result["quartiles_ms"]
        row = [
            result["work"],
            result["tokens"],
            f"{result['median_ms']:.2f}",
            f"{low:.2f}-{high:.2f}",
            f"{result['floor_ms']:.2f}",
            f"{result['ratio']:.2f}",
        ]
        rows.append(row)
    return table(rows)


def _transport_table(results: list[dict[str, Any]]) -> str:
    rows = [["all-reduce by", "bytes", "median µs", "GB/s"]]
    for result in results:
        size = result["bytes"]
        ms = result["median_ms"]
        rows.append([result["transport"], size, f"{1e3 * ms:.1f}", f"{size / ms / 1e6:.2f}"])
    return table(rows)


def _scaling_table(results: list[dict[str, Any]]) -> str:
    """Each speed-up is over the fewest ranks that had room."""
    runs_by_work: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for result in results:
        runs_by_work.setdefault((result["work"], result["tokens"]), []).append(result)

    rows: list[list[object]] = [["scaling", "tokens", "tp", "median ms", "speed-up", "of linear"]]
    for (work, tokens), runs in runs_by_work.items():
        fewest = runs[0]
        for run in runs:
            speedup = fewest["median_ms"] / run["median_ms"]
            linear = run["tp"] / fewest["tp"]
            figures = [f"{run['median_ms']:.2f}", f"{speedup:.2f}x", f"{speedup / linear:.0%}"]
            rows.append([work, tokens, run["tp"], *figures])
    return table(rows)
