"""Formats the benchmarks' results as Markdown tables."""

import pandas as pd

from experiments import tables


def format_baseline_table(results: pd.DataFrame) -> str:
    """Formats the step times of the cases that were compared with other implementations."""
    return tables.format_markdown_table(
        [
            {
                **_select_columns(row, "inputs", "quantiles", "seeds"),
                "Ours": _format_time(row, "ours"),
                "Plain JAX": _format_time(row, "plain"),
                "d3rlpy": _format_time(row, "d3rlpy"),
                "Lower bound": _format_time(row, "lower_bound"),
                "Plain / ours": _format_speedup(row, "plain"),
                "d3rlpy / ours": _format_speedup(row, "d3rlpy"),
            }
            for row in results.dropna(subset="plain_ms").to_dict("records")
        ]
    )


def format_variant_table(results: pd.DataFrame) -> str:
    """Formats the step times of the cases that were compared with their base case."""
    return tables.format_markdown_table(
        [
            {
                **_select_columns(row, "quantiles", "seeds", "actions", "family", "precision"),
                "Ours": _format_time(row, "ours"),
                "Relative to base case": f"{row['ours_ms'] / row['base_ms']:.2f}x",
            }
            for row in results.dropna(subset="base_ms").to_dict("records")
        ]
    )


def format_default_step_table(results: pd.DataFrame) -> str:
    """Formats the step times of `step.measure_default_step`."""
    return tables.format_markdown_table(
        [
            {
                **_select_columns(row, "inputs"),
                "Ours": _format_time(row, "ours"),
                "Lower bound": _format_time(row, "lower_bound"),
                "Ours / lower bound": f"{row['ours_ms'] / row['lower_bound_ms']:.1f}x",
            }
            for row in results.to_dict("records")
        ]
    )


def format_query_table(results: pd.DataFrame) -> str:
    """Formats the latencies and throughputs of `queries.measure_queries`."""
    return tables.format_markdown_table(
        [
            {
                **_select_columns(row, "inputs", "actions", "seeds"),
                "`act`, one row": f"{row['act_us']:.0f} µs",
                "`reward`, one row": f"{row['reward_us']:.0f} µs",
                "`LearnedReward`, one environment": f"{row['wrapper_us']:.0f} µs",
                "The same, each of 64": f"{row['vector_wrapper_us']:.1f} µs",
                "`score`, steps/s": f"{round(row['score_rate'], -3):,.0f}",
                "`evaluate`, steps/s": f"{round(row['evaluate_rate'], -3):,.0f}",
            }
            for row in results.to_dict("records")
        ]
    )


def format_command_table(results: pd.DataFrame) -> str:
    """Formats the times of `commands.measure_commands`."""
    titles = {"seconds": "Seconds", "cpu_seconds": "CPU seconds", "ratio": "Relative to the first"}
    return tables.format_markdown_table(
        [
            {"Command": row["command"]}
            | {x: f"{row[k]:.2f}" for k, x in titles.items() if k in row}
            for row in results.to_dict("records")
        ]
    )


def _select_columns(row: tables.Row, *names: str) -> tables.Row:
    return {name.capitalize(): row[name] for name in names}


def _format_time(row: tables.Row, implementation: str) -> str:
    milliseconds = row.get(f"{implementation}_ms")
    if pd.isna(milliseconds):
        return ""
    if milliseconds > 100:
        decimals = 0
    elif milliseconds > 1:
        decimals = 1
    else:
        decimals = 3
    return f"{milliseconds:.{decimals}f} ± {row[f'{implementation}_sd']:.{decimals}f}"


def _format_speedup(row: tables.Row, implementation: str) -> str:
    milliseconds = row.get(f"{implementation}_ms")
    if pd.isna(milliseconds):
        return ""
    speedup = milliseconds / row["ours_ms"]
    return f"{speedup:.1f}x" if speedup < 20 else f"{speedup:.0f}x"
