"""The workflows of `promote` and `rollback`. The field names of the results are the `--json` keys."""

from dataclasses import dataclass

from jobs.registry.model_registry import ModelRegistry
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec
lazy from jobs.refreshing.promotion import promote_bundle
lazy from jobs.refreshing.publishing import roll_back


@dataclass(frozen=True)
class PromotionResult:
    promoted: bool
    reason: str
    champion: int | None  # The champion's version after the attempt.
    forced: bool

    def raise_if_rejected(self) -> None:
        if not self.promoted:
            raise UserError(f"{self.reason} --force skips the gate.")


@dataclass(frozen=True)
class RollbackResult:
    champion: int | None
    held: bool


def run_promotion(spec: Spec, store: Store, bundle: str, force: bool) -> PromotionResult:
    decision = promote_bundle(spec, store, bundle, force)
    champion = ModelRegistry(store, spec.name).get_champion()
    return PromotionResult(
        promoted=decision.should_promote,
        reason=f"{'Promoted' if decision.should_promote else 'Not promoted'}: {decision.message}.",
        champion=champion.version if champion else None,
        forced=bool(decision.should_promote and champion and champion.forced),
    )


def run_rollback(spec: Spec, store: Store, version: int | None, hold: bool, release: bool) -> RollbackResult:
    """Restore `version`, by default the previous champion. With `release`, only unpin the champion."""
    if release and (hold or version):
        raise UserError("--release cannot be combined with --hold or --to.")
    registry = ModelRegistry(store, spec.name)
    if not release:
        roll_back(spec, store, version, hold)
    elif registry.is_held():
        registry.set_held(False)
    champion = registry.get_champion()
    return RollbackResult(champion.version if champion else None, registry.is_held())
