"""Phrases that the text and the HTML reports share."""

from dlakit.backend.findings import LayerReport, Report, counted


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:,.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def target_text(report: Report) -> str:
    return ", ".join([report.target, *([f"TensorRT {report.tensorrt}"] if report.tensorrt else []), report.precision])


def headline(report: Report) -> str:
    fallbacks = sum(layer.placement == "fallback" for layer in report.layers)
    return (
        f"{target_text(report)}: {len(report.layers) - fallbacks} of {counted(len(report.layers), 'layer')} on the "
        f"accelerator, in {counted(report.subgraphs, 'subgraph')}; {counted(fallbacks, 'fallback')}."
    )


def cited_reason(layer: LayerReport) -> str:
    return f"{layer.reason} [{layer.rule}, {layer.evidence}: {layer.source}]" if layer.rule else layer.reason
