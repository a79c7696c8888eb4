"""`firedamp guardian`."""

import signal
import sys
from typing import Annotated

import msgspec
import typer
from typer import Option

from firedamp.spec.errors import InputError
from firedamp.spec.pods import DEFAULT_JOURNAL, ClusterNamespace
from firedamp.spec.text import plain


def guardian(
    context: Annotated[str, Option(metavar="NAME", help="A kubeconfig's context, or in-cluster.")],
    namespace: Annotated[str, Option(metavar="NAME", help="The target's namespace.")],
    journal: Annotated[str, Option(metavar="NAME", help="The ConfigMap that holds the undos.")] = DEFAULT_JOURNAL,
    kubeconfig: Annotated[str | None, Option(metavar="FILE", envvar="KUBECONFIG", help="Holds the context.")] = None,
    once: Annotated[bool, Option("--once", help="Restore what dead runs have left, and exit.")] = False,
    close: Annotated[bool, Option("--close", help="Restore everything now, bar further scaling, and exit.")] = False,
) -> None:
    """Scale a Kubernetes workload back up when the run that scaled it down has died. It exits 1 if an undo fails.

    Example: firedamp guardian --context staging --namespace inference --once
    """
    from firedamp.chaos.backends.pods.guardian import Guardian

    flags = {"context": context, "namespace": namespace, "journal": journal, "kubeconfig": kubeconfig}
    for field in msgspec.structs.fields(ClusterNamespace):
        try:
            msgspec.convert(flags[field.name], field.type)
        except msgspec.ValidationError:
            raise InputError(f"--{field.name} is not a name that Kubernetes allows") from None
    restorer = Guardian(ClusterNamespace(context, namespace, kubeconfig, journal), lambda line: typer.echo(plain(line)))
    if close or once:
        raise typer.Exit(0 if (restorer.close if close else restorer.once)() else 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process ignores it otherwise
    restorer.run_forever()
