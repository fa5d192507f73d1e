"""Plots of results, from the `plot` extra. Each draws on `ax`, or a new one, and returns it.

A fitted `jaxdecomp.sklearn.PCA` may stand for a `PCAResult`.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxdecomp import EighResult, PCAResult, SpectralDensity, SVDResult
from jaxdecomp._pca.names import column_order, names_of

__all__ = ["biplot", "density", "scores", "scree", "spectrum"]

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
# Numbers with more distinct values than this are a quantity, and not labels.
_MAX_LABELS = 20


def _result(model: Any) -> Any:
    return model._as_result() if hasattr(model, "_as_result") else model


def _axes(ax: Axes | None, vector: Any) -> Axes:
    if np.ndim(vector) != 1:
        raise ValueError("plot one batch member at a time: jax.tree.map(lambda x: x[i], result)")
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def scree(model: PCAResult, *, ax: Axes | None = None) -> Axes:
    """Each component's share of the variance as a bar, and their running total as a line.

    >>> from jaxdecomp import plot
    >>> plot.scree(jd.pca(np.random.default_rng(0).normal(size=(50, 4)))).get_xlabel()
    'component'
    """
    shares = np.asarray(_result(model).explained_variance_ratio)
    ax, numbers = _axes(ax, shares), np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, label="each")
    ax.plot(numbers, np.cumsum(shares), ".-", color="C1", label="cumulative")
    ax.set(xlabel="component", ylabel="share of variance")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    return ax


def scores(
    model: PCAResult,
    x: Any,
    *,
    components: tuple[int, int] = (0, 1),
    groups: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of `x`, `(n, d)`, on two components. `groups`, `(n,)`, colours them by label.

    Numbers with over 20 distinct values get a colour bar instead of a legend.

    >>> from jaxdecomp import plot
    >>> x = np.random.default_rng(0).normal(size=(50, 4))
    >>> len(plot.scores(jd.pca(x), x, groups=x[:, 0] > 0).collections)
    2
    """
    model = _result(model)
    shares = np.asarray(model.explained_variance_ratio)
    if shares.ndim == 1 and not all(0 <= c < len(shares) for c in components):
        raise ValueError(f"cannot plot components {components} of a model that has {len(shares)}")
    ax = _axes(ax, shares)
    points = np.asarray(model.transform(x)).real[:, list(components)]
    style: dict[str, Any] = {"s": np.clip(8000 / len(points), 3, 25), "alpha": 0.7, "linewidths": 0}
    if groups is None:
        ax.scatter(*points.T, **style)
    elif (quantity := _quantity(groups, len(points))) is not None:
        shades = plt.get_cmap().with_extremes(bad="0.7")
        dots = ax.scatter(
            points[:, 0], points[:, 1], c=quantity, cmap=shades, plotnonfinite=True, **style
        )
        name = getattr(groups, "name", None)
        ax.figure.colorbar(dots, ax=ax).set_label("" if name is None else str(name), **_AS_TEXT)
    else:
        labels, members = zip(*_members(groups, len(points)), strict=True)
        drawn = [ax.scatter(*points[rows].T, **style) for rows in members]
        # Labels are given here, since a legend would skip those that start with an underscore.
        scale = (30 / style["s"]) ** 0.5
        for text in ax.legend(drawn, labels, fontsize="small", markerscale=scale).get_texts():
            text.set(**_AS_TEXT)
    xlabel, ylabel = (f"component {c + 1} ({shares[c]:.1%})" for c in components)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _labels(groups: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As objects, and which of them are known."""
    labels: np.ndarray = np.ma.asarray(groups, object).filled(np.nan)
    if labels.shape != (count,):
        raise ValueError(f"groups must hold one label for each of {count} rows, not {labels.shape}")
    # NaN and NaT differ from themselves, and pandas' NA cannot tell.
    return labels, np.array([x is not None and str(x == x) == "True" for x in labels])


def _quantity(groups: Any, count: int) -> np.ndarray | None:
    labels, known = _labels(groups, count)
    is_numeric = all(isinstance(x, Real) for x in labels[known])
    is_categorical = str(getattr(groups, "dtype", "")) == "category"
    if not is_numeric or is_categorical or len(set(labels[known])) <= _MAX_LABELS:
        return None
    return np.where(known, labels, np.nan).astype(float)


def _members(groups: Any, count: int) -> list[tuple[str, list[int]]]:
    """The rows of each group, in order, and then those that have none."""
    labels, known = _labels(groups, count)
    rows: dict[Any, list[int]] = {}
    for row in np.flatnonzero(known).tolist():
        rows.setdefault(labels[row], []).append(row)
    members = [(str(x), rows[x]) for x in sorted(rows, key=lambda x: (isinstance(x, str), x))]
    return members if known.all() else [*members, ("(missing)", list(np.flatnonzero(~known)))]


def biplot(
    model: PCAResult,
    x: Any,
    *,
    names: Sequence[str] | None = None,
    arrows: int = 8,
    components: tuple[int, int] = (0, 1),
    groups: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """`scores`, with `arrows` features that load strongly on that plane, in varied directions.

    `names`, `(d,)`, labels the arrows. By default they take a data frame's column names.

    >>> from jaxdecomp import plot
    >>> x = np.random.default_rng(0).normal(size=(50, 3))
    >>> sorted(t.get_text() for t in plot.biplot(jd.pca(x), x, names="abc").texts if t.get_text())
    ['a', 'b', 'c']
    """
    model = _result(model)
    ax = scores(model, x, components=components, groups=groups, ax=ax)
    loadings = np.asarray(model.components).real[list(components)].T
    own = model.feature_names if column_order(model.feature_names, names_of(x)) else names_of(x)
    labels = list((own or model.feature_names or range(len(loadings))) if names is None else names)
    chosen = _spread_out(loadings, arrows)
    reach = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    tips = loadings[chosen] * 0.7 / np.max(np.abs(loadings[chosen]) / reach)

    # Labels on each side are spread out from the bottom up, so that none covers another.
    line, taken = 0.045 * np.ptp(ax.get_ylim()), {True: -np.inf, False: -np.inf}
    for index in np.argsort(tips[:, 1]):
        tip, on_right = tuple(tips[index]), bool(tips[index, 0] >= 0)
        taken[on_right] = max(tip[1], taken[on_right] + line)
        ax.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "->", "color": "0.2", "shrinkB": 0})
        ax.annotate(
            str(labels[chosen[index]]),
            tip,
            (tip[0] + (0.04 if on_right else -0.04) * reach[0], taken[on_right]),
            ha="left" if on_right else "right",
            va="center",
            fontsize="small",
            bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5},
            arrowprops={"arrowstyle": "-", "color": "0.6", "relpos": (not on_right, 0.5)},
            **_AS_TEXT,
        )
        ax.update_datalim([1.3 * tips[index], (0, taken[on_right] + line)])
    ax.autoscale_view()
    return ax


def _spread_out(points: np.ndarray, count: int) -> list[int]:
    """Points far from the origin and from each other. The longest alone often point one way."""
    length = np.linalg.norm(points, axis=1)
    room, chosen = length, []
    for _ in range(min(count, len(points))):
        chosen.append(int(np.argmax(room * length**2)))
        room = np.minimum(room, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return list(dict.fromkeys(chosen))


def spectrum(result: EighResult | SVDResult | PCAResult, *, ax: Axes | None = None) -> Axes:
    """The k values of a result, with their residuals on a logarithmic axis at the right.

    >>> from jaxdecomp import plot
    >>> plot.spectrum(jd.svd(np.random.default_rng(0).normal(size=(9, 4)))).get_ylabel()
    'singular value'
    """
    result = _result(result)
    if isinstance(result, EighResult):
        name, values = "eigenvalue", result.eigenvalues
    else:
        name = "singular value"
        values = result.S if isinstance(result, SVDResult) else result.singular_values
    ax, numbers = _axes(ax, values), np.arange(1, len(values) + 1)
    lines = ax.plot(numbers, values, "o-", markersize=4, label=name)
    ax.set(xlabel="index", ylabel=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    right, residuals = ax.twinx(), np.asarray(result.info.residuals)
    lines += right.plot(numbers, residuals, "x", color="C1", label="residual")
    right.set_ylabel("residual")
    if np.any(residuals > 0):
        right.set_yscale("log", nonpositive="mask")
    right.legend(handles=lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def density(
    estimate: SpectralDensity,
    *,
    width: float | None = None,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A spectral density, smoothed over `width`. `log` shows outliers beside a tall bulk.

    >>> from jaxdecomp import plot
    >>> plot.density(jd.spectral_density(jnp.diag(jnp.linspace(0, 1, 50)))).get_xlabel()
    'eigenvalue'
    """
    nodes = np.asarray(estimate.nodes)
    ax = _axes(ax, nodes)
    margin = max(0.1 * np.ptp(nodes), 1e-2 * np.abs(nodes).max(), 4 * (width or 0)) or 1
    grid = np.linspace(nodes.min() - margin, nodes.max() + margin, 1000)
    curve = np.asarray(estimate.smooth(grid, width))
    (line,) = ax.plot(grid, curve)
    ax.fill_between(grid, curve, alpha=0.2, color=line.get_color())
    ax.set(xlabel="eigenvalue", ylabel="density")
    if log:
        ax.set(yscale="log", ylim=(1e-6 * curve.max(), 2 * curve.max()))
    return ax
