"""`gpuslice kueue-config`"""

import click

from cli.commands import explain

_USUAL_CARD_MIB = 80 * 1024


def _to_mib(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    from gpuslice.api import records
    from gpuslice.text import spelling, units

    if text is None:
        return None
    quantity = units.size_as_quantity(text.strip())
    try:
        mib = units.parse_quantity(quantity) // units.MIB
    except units.QuantityError:
        mib = 0
    # Cards are sold as 80GB and have 80Gi, so a decimal size is a mistake.
    if not (quantity.endswith("i") and 0 < mib <= records.MAX_MIB):
        raise click.BadParameter(
            f"{spelling.quote(text)} is not the memory of a card; write it in Gi or Mi, like 80Gi or 23028Mi"
        )
    return mib


@click.command("kueue-config")
@click.option(
    "--card",
    "card_mib",
    metavar="SIZE",
    callback=_to_mib,
    help="The memory of one card, by which percents and whole cards are counted. Without it: 80Gi.",
)
@click.option("--policy", "policy_file", metavar="FILE", help="The Settings to apply, bare or in ConfigMaps.")
def command(card_mib: int | None, policy_file: str | None) -> None:
    """Print the settings by which Kueue counts shares, without a cluster.

    Add the output to Kueue's Configuration. It turns every way of asking for a card into gpuslice.io/memory
    and gpuslice.io/core, on which a ClusterQueue can then have quotas.
    """
    import yaml

    from gpuslice.text import units
    from policies.api import policy_set
    from policies.codec import loader
    from webhook import public as webhook

    loaded = loader.load(*explain.read_file(policy_file)) if policy_file else ()
    settings = policy_set.PolicySet(loaded).settings
    size = card_mib or _USUAL_CARD_MIB
    click.echo("# Add this to Kueue's Configuration (config.kueue.x-k8s.io/v1beta2, Kueue 0.16 or later).")
    click.echo(f"# Percents and whole cards are counted for a card of {units.format_mib(size)}.")
    if not card_mib:
        click.echo("# That size is only a default. Give your cards' own with --card.")
    click.echo(yaml.safe_dump(webhook.kueue_configuration(settings, size), sort_keys=False), nl=False)
