"""The flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from gpudeck.kube.client import Client
from gpudeck.kube.credentials import Kubeconfig

Format = Literal["json", "yaml", "wide"]
Output = Annotated[Format | None, Parameter(name=("--output", "-o"), help="The output format.")]
Namespace = Annotated[str | None, Parameter(name=("--namespace", "-n"))]
AllNamespaces = Annotated[bool, Parameter(name=("--all-namespaces", "-A"))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Connection:
    kubeconfig: Path | None = None
    """The kubeconfig file, instead of $KUBECONFIG or ~/.kube/config."""
    context: str | None = None
    """The kubeconfig's context, instead of its current one."""

    def client(self) -> Client:
        return Client(Kubeconfig(self.kubeconfig, self.context))


AS_KUBECTL = Connection()
