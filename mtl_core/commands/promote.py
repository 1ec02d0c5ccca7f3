"""`mtl promote`: move the champion alias to a newer or an older model version."""

import shlex
from dataclasses import dataclass

from mtl_core.runtime.result import Result
from mtl_core.tracking import registry, store
from mtl_core.tracking.models import load_model
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.tracking.versions import resolve_version


@dataclass(frozen=True, kw_only=True)
class PromoteResult(Result):
    name: str
    version: int
    model_uri: str
    previous: int | None  # the version that was the champion before
    notes: list[str]  # both versions' scores

    def format_summary(self) -> list[str]:
        if self.previous == self.version:
            return [f"{self.model_uri} is @champion already."]
        lines = [f"{self.model_uri} is now @champion. Whatever has the old one loaded must load it again."]
        lines += self.notes
        if self.previous:
            lines.append(f"To go back: mtl promote {shlex.quote(f'models:/{self.name}/{self.previous}')}")
        return lines


@silence_mlflow()
def run_promote(model_uri: str) -> PromoteResult:
    """Make `model_uri` the champion, without a comparison. This needs neither its data nor its run."""
    store.prepare_store(must_exist=True)
    version = resolve_version(model_uri)
    load_model(version.uri)  # Raises for a corrupt or foreign model, which clients of @champion can't load.
    previous_champion = registry.get_champion(version.name)
    alias_note = registry.promote_version(version).alias_note
    return PromoteResult(
        name=version.name,
        version=version.number,
        model_uri=version.uri,
        previous=previous_champion.number if previous_champion else None,
        notes=[alias_note] if alias_note else [],
    )
