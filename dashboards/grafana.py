"""What Grafana's two dashboards have in common: their frame, their filters and the look of a panel."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

from . import filters

_TRACE_ID_PIXELS = 290


class TableColumn(NamedTuple):
    source: str  # its name in the query's answer
    title: str
    unit: str = "string"  # or Grafana would format a model named 7 as a number
    links: Sequence[dict[str, Any]] = ()


class PanelRow(NamedTuple):
    title: str
    panels: Sequence[Any]
    collapsed: bool = True  # so that it makes no query, and shows nothing to those without its data


def source(kind: str) -> Any:
    return options.DataSourceRef(type_val=kind, uid="${datasource}")


def _panel(panel: Any, title: str, description: str, queries: Sequence[Any]) -> Any:
    targets = [query.ref_id(chr(ord("A") + at)) for at, query in enumerate(queries)]
    return panel.title(title).description(description).targets(targets).span(12).height(9)


def chart(title: str, description: str, unit: str, queries: Sequence[Any], *, stacked: bool) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    panel = timeseries.Panel().min(0).legend(legend.display_mode(options.LegendDisplayMode.LIST)).tooltip(tooltip)
    if stacked:
        panel.fill_opacity(40).stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    return _panel(panel.unit(unit), title, description, queries)


def listing(
    title: str, description: str, query: Any, columns: Sequence[TableColumn], by: str, *, desc: bool = True
) -> Any:
    """A table of these columns alone, in this order, sorted by the one whose title is `by`."""
    names = [column.source for column in columns]
    arranged = {
        "indexByName": {name: at for at, name in enumerate(names)},
        "renameByName": {column.source: column.title for column in columns},
    }
    panel = table.Panel().sort_by([common.TableSortByFieldState().display_name(by).desc(desc)])
    for name, settings in (("filterFieldsByName", {"include": {"names": names}}), ("organize", arranged)):
        panel.with_transformation(models.DataTransformerConfig(id_val=name, options=settings))
    for column in columns:
        style: dict[str, Any] = {"unit": column.unit}
        if column.links:
            style |= {"links": list(column.links), "custom.width": _TRACE_ID_PIXELS}
        panel.override_by_name(column.title, [models.DynamicConfigValue(*each) for each in style.items()])
    return _panel(panel, title, description, [query])


def frame(kind: str, description: str, values_of: Callable[[str], str], everything: str) -> Any:
    """An empty dashboard. `values_of` gives the query behind a filter, and `everything` is what its All stands for."""
    others = dashboard.DashboardLink("gputrace").type(models.DashboardLinkType.DASHBOARDS).tags(["gputrace"])
    board = (
        dashboard.Dashboard(f"gputrace ({kind.capitalize()})")
        .uid(f"gputrace-{kind}")
        .description(description)
        .tags(["gputrace"])
        .link(others.keep_time(True))
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type(kind))
    )
    for name in filters.FILTERS:
        query = values_of(name)
        board.with_variable(
            dashboard.QueryVariable(name)
            .label(filters.title_of(name))
            .datasource(source(kind))
            .query(query)
            .regex('/"(.*)"/' if query.startswith("query_result") else "")  # whose lines are whole samples
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(models.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(everything)
            .current(models.VariableOption(text="All", value="$__all"))
        )
    return board


def to_json(kind: str, board: Any, rows: Iterable[PanelRow]) -> str:
    """The dashboard with these rows. Each panel that has no id is given the next."""
    numbers = itertools.count(1)
    for row in rows:
        header = dashboard.Row(row.title).id(next(numbers))
        panels = [panel.id(panel.build().id_val or next(numbers)).datasource(source(kind)) for panel in row.panels]
        for panel in panels if row.collapsed else ():
            header.with_panel(panel)
        board.with_row(header)
        for panel in () if row.collapsed else panels:
            board.with_panel(panel)
    content = json.loads(JSONEncoder().encode(board.build()))
    for variable in content["templating"]["list"]:
        for key in ("auto", "auto_min", "auto_count"):  # the SDK gives these to all, but only intervals have them
            variable.pop(key, None)
    for link in content["links"]:
        del link["placement"]  # the SDK's default would hide it in a menu
    return json.dumps(content, indent=2, sort_keys=True) + "\n"
