"""What Grafana's two dashboards have in common: their frame, their filters and the look of a panel."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

from .panels import FILTERS


def source(kind: str) -> Any:
    return options.DataSourceRef(type_val=kind, uid="${datasource}")


def _panel(panel: Any, title: str, description: str, unit: str, queries: Sequence[Any]) -> Any:
    targets = [query.ref_id(chr(ord("A") + at)) for at, query in enumerate(queries)]
    return panel.title(title).description(description).unit(unit).targets(targets).span(12).height(9)


def chart(title: str, description: str, unit: str, queries: Sequence[Any], *, stacked: bool) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    panel = timeseries.Panel().min(0).legend(legend.display_mode(options.LegendDisplayMode.LIST)).tooltip(tooltip)
    if stacked:
        panel.fill_opacity(40).stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    return _panel(panel, title, description, unit, queries)


def ranking(title: str, description: str, unit: str, query: Any, columns: Mapping[str, str], first: str) -> Any:
    """A table with its `columns` renamed, and sorted by the one that is then called `first`."""
    tidy = {"excludeByName": {"Time": True}, "renameByName": dict(columns)}
    panel = table.Panel().with_transformation(models.DataTransformerConfig(id_val="organize", options=tidy))
    panel.sort_by([common.TableSortByFieldState().display_name(first).desc(True)])
    return _panel(panel, title, description, unit, [query])


def build(kind: str, description: str, values_of: Callable[[str], str], everything: str, panels: Iterable[Any]) -> str:
    """A dashboard's JSON. `values_of` gives the query behind a filter, and `everything` is what its All stands for."""
    board = (
        dashboard.Dashboard(f"gputrace ({kind.capitalize()})")
        .uid(f"gputrace-{kind}")
        .description(description)
        .tags(["gputrace"])
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type(kind))
    )
    for name in FILTERS:
        board.with_variable(
            dashboard.QueryVariable(name)
            .label(name.capitalize())
            .datasource(source(kind))
            .query(values_of(name))
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(models.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(everything)
            .current(models.VariableOption(text="All", value="$__all"))
        )
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number).datasource(source(kind)))
    content = json.loads(JSONEncoder().encode(board.build()))
    for variable in content["templating"]["list"]:
        for key in ("auto", "auto_min", "auto_count"):  # the SDK gives these to all, but only intervals have them
            variable.pop(key, None)
    return json.dumps(content, indent=2, sort_keys=True) + "\n"
