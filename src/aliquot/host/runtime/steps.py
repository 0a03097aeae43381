"""Changing the runtime's config on trial: if it cannot start a sandbox afterwards, the old one comes back."""

from functools import partial

from aliquot.core.node_config import runtime_settings
from aliquot.core.node_config.items import Item, RuntimeConfig, RuntimeParameter, RuntimeSection, Spec
from aliquot.core.node_config.packages import is_toolkit
from aliquot.core.node_config.runtime_settings import CRI_PLUGINS, OPEN_DEFAULT_RUNTIME, settings_of
from aliquot.host.files import FileChange, digest, file_changes
from aliquot.host.journal import Journal, Runtime, RuntimeTrial
from aliquot.host.machine import HostError, Machine
from aliquot.host.package_managers import PackageManager, Transaction
from aliquot.host.runtime import config, service
from aliquot.host.runtime.discovery import find_runtime, listener
from aliquot.host.runtime.toml_files import values_in
from aliquot.host.work import Step, Work

CDI_ITEM = Item(
    # Not a valid object name, so that no user's item can have it.
    "CDI",
    Spec(
        runtimecfg=RuntimeConfig(
            (RuntimeSection(f'plugins."{CRI_PLUGINS[2]}"', (RuntimeParameter("enable_cdi", True),)),)
        )
    ),
)

_AREA = "runtime"
_TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"


def runtime_steps(work: Work) -> list[Step]:
    if work.item == CDI_ITEM and not _cdi_is_ours_to_set(work):
        return []
    machine, settings = work.machine, settings_of(work.spec.runtimecfg)
    records = work.journal.files.values()
    if not settings and not any(each.area == _AREA and work.item.name in each.settings for each in records):
        return []
    runtime = find_runtime(machine)
    placement = config.Placement()
    if settings:
        if runtime is None and work.packages_to_come:
            return []
        if runtime is None:
            raise HostError("runtimecfg needs containerd, k3s, RKE2 or CRI-O, and none was found")
        following = work.all_items[work.all_items.index(work.item) + 1 :]
        later = {k: v for item in following for k, v in settings_of(item.spec.runtimecfg).items()}
        placement = config.place(machine, runtime, settings, later)
        _check_default_runtime(work, placement)
        work.warnings += [f"{key[-1]} means nothing to CRI-O, and is left out" for key in placement.left_out]
    changes = file_changes(work, _AREA, placement.wanted, partial(config.form_of, machine, runtime))
    steps = [change.step(work) for change in changes]
    if not machine.live or runtime is None:
        return steps
    stale = work.item == CDI_ITEM and _runs_without_cdi(machine, runtime)
    if not stale and not any(change.changes_text for change in changes):
        return steps
    if not work.unattended and listener(machine, runtime.socket) is None:
        work.warnings.append(f"{runtime.name} is not running, so the new config is untried")
        return steps
    if runtime.name != "containerd" and not machine.has_systemd():
        raise HostError(f"restarting {runtime.name} needs systemd, which does not run on this machine")
    # With the item, so that any edit of it is a way to ask for another try.
    outcome = digest(repr((work.spec, [change.after for change in changes])))
    rejected, cause = work.journal.rejected.get(work.item.name, ("", ""))
    if rejected == outcome and work.unattended:
        raise HostError(cause)
    return [
        Step("", partial(_begin_trial, work, runtime, changes, outcome)),
        *steps,
        Step(f"restart {runtime.name} and try a sandbox", partial(_end_own_trial, work)),
    ]


def end_trial(machine: Machine, journal: Journal) -> str | None:
    """Restarts the runtime and keeps or rolls back the change on trial. Gives the cause of a roll-back."""
    trial = journal.trial
    assert trial is not None
    problem = _restart_and_try(machine, trial)
    if problem is None and trial.item == CDI_ITEM.name and trial.item in journal.items():
        problem = service.cdi_problem(machine, trial.runtime)
    if problem is None:
        journal.rejected.pop(trial.item, None)
    else:
        for path, text in trial.texts.items():
            machine.write(path, text)
            journal.files.pop(path, None)
        journal.files |= {path: record for path, record in trial.records.items() if record}
        problem = f"{trial.runtime.name} failed with the new config, so the old one is back: {problem}"
        if still := _restart_and_try(machine, trial):
            problem += f". It fails with the old one too: {still}"
        journal.rejected[trial.item] = (trial.digest, problem)
    journal.trial = None
    journal.save(machine)
    return problem


def check_removal(machine: Machine, manager: PackageManager, transaction: Transaction) -> None:
    """Raises if the default runtime would lose its program, after which no pod starts, ours included."""
    runtime = find_runtime(machine) if transaction.remove else None
    if runtime is None or not runtime.config:
        return
    in_force = config.place(machine, runtime, {}).in_force
    name, program = runtime_settings.default_runtime(in_force)
    path = machine.find_program(str(program)) if program else None
    needed = manager.owners(path) if path else set()
    # The toolkit's packages need each other, and a newer one may take an older one's place.
    if runtime_settings.makes_nvidia_default(in_force):
        toolkit = set(filter(is_toolkit, transaction.remove))
        needed = needed - toolkit if any(map(is_toolkit, transaction.install)) else needed | toolkit
    if lost := sorted(needed & {*transaction.remove}):
        raise HostError(
            f"will not remove {', '.join(lost)} while {name} is {runtime.name}'s default runtime, for no pod "
            "could start: first make another one the default, or revert the item that chose it"
        )


def _cdi_is_ours_to_set(work: Work) -> bool:
    """Whether it is off, or on only because we keep it so. An item that decides the matter is obeyed."""
    machine, items = work.machine, [item for item in work.all_items if item != CDI_ITEM]
    if any(config.ENABLE_CDI in settings_of(item.spec.runtimecfg) for item in items):
        return False
    runtime = find_runtime(machine)
    if runtime is None or not runtime.config:
        return False
    if CDI_ITEM.name in work.journal.items():
        return True
    if machine.live and listener(machine, runtime.socket):
        return _runs_without_cdi(machine, runtime)
    return config.cdi_is_off(machine, runtime)


def _runs_without_cdi(machine: Machine, runtime: Runtime) -> bool:
    return (service.cdi_problem(machine, runtime) or "").startswith(service.CDI_IS_OFF)


def _begin_trial(work: Work, runtime: Runtime, changes: list[FileChange], outcome: str) -> None:
    # One that is only starting must not pass for one that never could start a sandbox.
    service.wait_until_serving(work.machine, runtime)
    if problem := service.sandbox_problem(work.machine, runtime):
        work.warnings.append(f"{runtime.name} could not start a sandbox even before the change: {problem}")
    texts = {change.path: change.before for change in changes}
    records = {path: work.journal.files.get(path) for path in texts}
    work.journal.trial = RuntimeTrial(work.item.name, runtime, problem is None, texts, records, outcome)
    work.save()


def _end_own_trial(work: Work) -> None:
    if problem := end_trial(work.machine, work.journal):
        raise HostError(problem)


def _restart_and_try(machine: Machine, trial: RuntimeTrial) -> str | None:
    try:
        service.restart(machine, trial.runtime)
    except HostError as error:
        return str(error)
    return service.sandbox_problem(machine, trial.runtime) if trial.started_sandboxes else None


def _check_default_runtime(work: Work, placement: config.Placement) -> None:
    """With a default runtime that cannot run, no pod starts on the node, ours included."""
    machine, after = work.machine, placement.in_force | placement.own
    name, program = runtime_settings.default_runtime(after)
    name = name or "runc"
    if not any(key[-1].startswith("default_runtime") or name in key for key in placement.own):
        return
    problem = None
    if name not in ("runc", "crun") and not any("runtimes" in key and name in key for key in after):
        problem = f"the default runtime {name!r} is not defined: add its table under runtimes"
    elif program and not machine.has_program(str(program)):
        problem = f"the default runtime's program {program} is missing: install it in an earlier item"
    if problem and not work.packages_to_come:
        if machine.live:
            raise HostError(problem)
        work.warnings.append(problem)
    toolkit = values_in(machine.read(_TOOLKIT_CONFIG), _TOOLKIT_CONFIG)
    closed = toolkit.get(("accept-nvidia-visible-devices-envvar-when-unprivileged",)) is False
    if runtime_settings.makes_nvidia_default(after) and not closed:
        work.warnings.append(OPEN_DEFAULT_RUNTIME)
