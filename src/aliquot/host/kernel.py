"""Kernel arguments and modules, through the distribution's boot tools."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from aliquot.core.node_config.runtime_settings import Key, Settings
from aliquot.host.files import FileChange, WholeFile, file_changes, whole_file_changes
from aliquot.host.machine import HostError, Machine
from aliquot.host.work import Step, Work

GRUB_DEFAULTS = "/etc/default/grub"
BOOT_ENTRIES, INITRAMFS = "boot-entries", "initramfs"
HEADER = "# Written by Aliquot, which undoes edits to this file.\n"

_ASSIGNMENT = re.compile(
    r"""(?m)^[ \t]*(?:export[ \t]+)?GRUB_CMDLINE_LINUX(?P<only_normal_boots>_DEFAULT)?="""
    r"""(?P<value>"(?:[^"\\]|\\[\s\S])*"|'[^']*'|[^\s"';]*)(?=[\s;]|\Z)"""
)
_SLOW_TOOL = 1800


class GrubDefaults:
    """A key is one argument, and its value says whether it should be there."""

    mode = 0o644

    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        for (argument,), wanted in own.items():
            present = any(_means(argument, word, wanted) for word in _arguments(text or "", wanted))
            if wanted and not present:
                text = _add(text or "", argument)
            elif present and not wanted:
                text = _remove(text or "", partial(_means, argument, exactly=False))
        return text

    def undo(self, text: str, original: str | None, keys: Iterable[Key]) -> str | None:
        before = _arguments(original or "")
        for (argument,) in keys:
            if argument not in before:
                text = _remove(text, argument.__eq__)
            for word in before:
                if _means(argument, word, exactly=False) and word not in _arguments(text):
                    text = _add(text, word)
        return text


def argument_steps(work: Work) -> list[Step]:
    machine, arguments = work.machine, work.spec.kernelarguments
    settings: Settings = {(argument.name,): argument.exist for argument in arguments}
    changes = file_changes(
        work, "grub", {GRUB_DEFAULTS: settings} if settings else {}, lambda _: GrubDefaults()
    )
    if machine.live:
        running = (machine.read("/proc/cmdline") or "").split()
        for argument in arguments:
            if any(_means(argument.name, word, argument.exist) for word in running) != argument.exist:
                work.reboot_reasons.append(
                    f"to boot {'with' if argument.exist else 'without'} {argument.name}"
                )
    altered: set[str] = set()
    for change in changes:
        altered |= {*_arguments(change.before or "")} ^ {*_arguments(change.after or "")}
    names = sorted({word.partition("=")[0] for word in altered if not word.startswith("$")})
    steps = [change.step(work, partial(work.begin, BOOT_ENTRIES, *names)) for change in changes]
    return steps + _follow_up(work, BOOT_ENTRIES, changes, ("grubby", "update-grub"), _update_boot_entries)


def module_steps(work: Work) -> list[Step]:
    machine, modules = work.machine, work.spec.kernelmodules
    blacklists = {
        f"/etc/modprobe.d/aliquot-{module.name}.conf": WholeFile(f"{HEADER}blacklist {module.name}\n")
        for module in modules
        if module.blacklist
    }
    changes = whole_file_changes(work, "blacklist", blacklists)
    steps = [change.step(work, partial(work.begin, INITRAMFS)) for change in changes]
    # The initramfs has its own copy of the blacklist, and loads graphics drivers early.
    steps += _follow_up(work, INITRAMFS, changes, ("update-initramfs", "dracut"), _rebuild_initramfs)
    at_boot = {
        f"/etc/modules-load.d/aliquot-{module.name}.conf": WholeFile(f"{HEADER}{module.name}\n")
        for module in modules
        if module.autoload
    }
    steps += [change.step(work) for change in whole_file_changes(work, "autoload", at_boot)]
    for module in modules if machine.live else ():
        if module.blacklist and is_loaded(machine, module.name):
            work.reboot_reasons.append(f"to boot without the module {module.name}")
        if module.autoload and not is_loaded(machine, module.name) and not _is_built_in(machine, module.name):
            steps.append(Step(f"load the module {module.name}", partial(_load, machine, module.name)))
    return steps


def is_loaded(machine: Machine, module: str) -> bool:
    return (machine.sysfs / "module" / module.replace("-", "_")).is_dir()


def _is_built_in(machine: Machine, module: str) -> bool:
    files = machine.read(f"/lib/modules/{machine.kernel_releases()[0]}/modules.builtin") or ""
    return f"/{module}.ko\n".replace("-", "_") in files.replace("-", "_")


def _load(machine: Machine, module: str) -> None:
    machine.run("modprobe", module)


def _follow_up(
    work: Work, task: str, changes: list[FileChange], tools: tuple[str, ...], use: Callable[[Work, str], None]
) -> list[Step]:
    if work.pending(task) is None and not any(change.changes_text for change in changes):
        return []
    if not work.machine.live:
        # Boot tools probe the disks of the machine that they run on, so they cannot be aimed at a tree.
        if work.reverting and work.pending(task) is not None:
            return [Step("", partial(work.finish, task))]
        work.warnings.append(f"{' or '.join(tools)} has not run: apply again on the running machine")
        return []
    tool = next(filter(work.machine.has_program, tools), None)
    if tool is None:
        if work.packages_to_come:
            return []
        raise HostError(
            f"neither {' nor '.join(tools)} is installed, so the next boot would not see the change"
        )

    def run() -> None:
        use(work, tool)
        work.finish(task)

    return [Step(f"run {tool}", run)]


def _update_boot_entries(work: Work, tool: str) -> None:
    if tool == "update-grub":
        work.machine.run(tool, timeout=_SLOW_TOOL)
        return
    # grubby replaces arguments by name, so it gets every value that a name should have.
    names = work.pending(BOOT_ENTRIES) or []
    defaults = _arguments(work.machine.read(GRUB_DEFAULTS) or "")
    kept = [word for word in defaults if word.partition("=")[0] in names]
    if gone := sorted(set(names) - {word.partition("=")[0] for word in kept}):
        work.machine.run(tool, "--update-kernel=ALL", f"--remove-args={' '.join(gone)}")
    if kept:
        work.machine.run(tool, "--update-kernel=ALL", f"--args={' '.join(kept)}")


def _rebuild_initramfs(work: Work, tool: str) -> None:
    options = ("-u", "-k", "all") if tool == "update-initramfs" else ("--force", "--regenerate-all")
    work.machine.run(tool, *options, timeout=_SLOW_TOOL)


def _means(argument: str, word: str, exactly: bool) -> bool:
    """To remove an argument, its name alone stands for any value."""
    return word == argument or (not exactly and word.startswith(f"{argument}="))


def _unquoted(assignment: re.Match[str]) -> tuple[str, str]:
    value = assignment["value"]
    return (value[0], value[1:-1]) if value.startswith(('"', "'")) else ('"', value)


def _arguments(text: str, effective: bool = False) -> list[str]:
    """With `effective`, only what is left once later assignments have replaced earlier ones."""
    variables: dict[str | None, list[str]] = {}
    for assignment in _ASSIGNMENT.finditer(text):
        variable, value = assignment["only_normal_boots"], _unquoted(assignment)[1]
        earlier = variables.get(variable, []) if not effective or "GRUB_CMDLINE_LINUX" in value else []
        variables[variable] = earlier + value.split()
    return [word for words in variables.values() for word in words]


def _with_value(text: str, assignment: re.Match[str], quote: str, value: str) -> str:
    return f"{text[: assignment.start('value')]}{quote}{value}{quote}{text[assignment.end('value') :]}"


def _add(text: str, argument: str) -> str:
    assignments = [each for each in _ASSIGNMENT.finditer(text) if not each["only_normal_boots"]]
    if not assignments:
        start = text if text.endswith("\n") or not text else f"{text}\n"
        return f'{start}GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {argument}"\n'
    quote, value = _unquoted(assignments[-1])
    return _with_value(text, assignments[-1], quote, f"{value} {argument}" if value else argument)


def _remove(text: str, unwanted: Callable[[str], bool]) -> str:
    for assignment in reversed(list(_ASSIGNMENT.finditer(text))):
        quote, value = _unquoted(assignment)
        kept = re.sub(r"\s*(\S+)", lambda word: "" if unwanted(word[1]) else word[0], value)
        if kept != value:
            text = _with_value(text, assignment, quote, kept.lstrip())
    return text
