"""This module silences known findings, by rules from `ignore=`, pyproject.toml and comments."""

from __future__ import annotations

import difflib
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tomli

from syncguard.findings import KINDS, Finding, Frame, Site
from syncguard.reporting import paths
from syncguard.reporting.text import not_utf8

_FORMS = '"kind", "kind:file-pattern" or "kind:file-pattern::function"'
_COMMENT = re.compile(r"#\s*syncguard\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")
METRIC = "<metric>"
"""In a rule, this takes the place of the file pattern, so that the function pattern matches the key
of a metric that ranks reduce."""
_TABLE_KEYS = ("kind", "where", "reason")


@dataclass(frozen=True)
class IgnoreRule:
    """An `IgnoreRule` matches findings of one kind, by glob patterns for a file and a function.

    The file's pattern need only match the end of its path.
    """

    text: str
    kind: str
    file: str = "*"
    function: str = "*"

    def matches(self, finding: Finding) -> bool:
        """Return whether this rule covers a site of the finding, or a library frame below one."""
        if finding.kind != self.kind:
            return False
        if self.file == self.function == "*":
            return True
        if self.file == METRIC:
            return any(fnmatchcase(key, self.function) for key in _metrics(finding))
        sites = _own_sites(finding)
        frames = (frame for site in sites for frame in paths.frames_within(site))
        return any(map(self._covers, sites)) or any(map(self._covers, frames))

    def _covers(self, place: Site | Frame) -> bool:
        path = paths.matching_path(place.file)
        return fnmatchcase(place.function, self.function) and (
            fnmatchcase(path, self.file)
            or fnmatchcase(path, f"*/{self.file}")
            or fnmatchcase(place.file.replace("\\", "/"), self.file)
        )


def _own_sites(finding: Finding) -> tuple[Site, ...]:
    # A host sync's later sites belong to the race that it hides.
    return finding.sites[:1] if finding.is_host_sync else finding.sites


def _metrics(finding: Finding) -> list[str]:
    keys = finding.evidence.get("metrics")
    return [str(key) for key in keys] if isinstance(keys, list | tuple) else []


def unknown_kind(kind: str) -> str:
    """Return the error message for an unknown kind of finding, with the closest valid kind."""
    close = difflib.get_close_matches(kind.lower(), KINDS, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"{kind!r} is not a kind of finding.{guess} The kinds are {', '.join(KINDS)}."


def parse_rule(text: str) -> IgnoreRule:
    """Read one rule, or raise ValueError with the way to correct it."""
    if not isinstance(text, str):
        raise ValueError(f"Bad ignore rule {text!r}: a rule is a string, written {_FORMS}.")
    kind, colon, rest = (part.strip() for part in text.partition(":"))
    if kind not in KINDS:
        raise ValueError(f"Bad ignore rule {text!r}: {unknown_kind(kind)}")
    if not colon:
        return IgnoreRule(text, kind)
    file, function = (p.strip() for p in rest.rsplit("::", 1)) if "::" in rest else (rest, "*")
    if not file or not function or file.startswith(":"):
        raise ValueError(
            f"Bad ignore rule {text!r}: the file pattern or the function is empty. "
            f"Write {_FORMS}, with * for any file."
        )
    if re.search(r":\d+$", file) or function.isdecimal():
        raise ValueError(
            f"Bad ignore rule {text!r}: a rule cannot name a line, because lines move. "
            f"Name the function after '::', or put `# syncguard: ignore[{kind}]` on that line."
        )
    if re.search(r"\.py:[^:]+$", file):
        raise ValueError(
            f"Bad ignore rule {text!r}: two colons go before the function. Write {_FORMS}."
        )
    file = file.replace("\\", "/").removeprefix("./")
    return IgnoreRule(text, kind, file + "*" if file.endswith("/") else file, function)


def rule_for(finding: Finding) -> str:
    """Return the narrowest rule that silences this finding and survives edits to the file."""
    if metrics := _metrics(finding):  # one line of the framework reduces all metrics
        return f"{finding.kind}:{METRIC}::{_literal(metrics[0])}"
    places = [paths.origin(finding, site) for site in _own_sites(finding) if site.line]
    if not places:
        return finding.kind
    place = next((frame for frame in places if isinstance(frame, Frame)), places[0])  # a library's
    return f"{finding.kind}:{_literal(paths.short_path(place.file))}::{_literal(place.function)}"


def _literal(name: str) -> str:
    """Return a pattern that matches a name, and is safe to print and to parse again."""
    pattern = re.sub(r"[*?\[:]|^ | $|^\d(?=\d*$)", r"[\g<0>]", name)
    return "".join(char if char.isprintable() else "?" for char in pattern) or "*"


def commented_kinds(finding: Finding) -> Iterator[str]:
    """Yield the kinds, valid or not, in the `# syncguard: ignore[...]` on a finding's lines."""
    lines = [site.source for site in _own_sites(finding)]
    if caller := paths.library_caller(finding):
        lines.append(linecache.getline(caller.file, caller.line))
    for line in lines:
        for names in _COMMENT.findall(line):
            yield from (name.strip() for name in names.split(","))


def project_rules(start: Path | None = None) -> list[IgnoreRule]:
    """Return the rules of the nearest pyproject.toml at or above a folder.

    The default is the working folder. A bad rule, or a file that mentions syncguard and is not TOML
    in UTF-8, raises ValueError.
    """
    try:
        start = start or Path.cwd()
        candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
        path = next((path for path in candidates if path.is_file()), None)
        data = path.read_bytes() if path else b""
    except OSError:
        return []
    # A file that never mentions syncguard is not parsed, so it cannot stop a job. Zero bytes do not
    # hide the word, so that rules saved as UTF-16 get an error and are not passed over in silence.
    if b"syncguard" not in data.replace(b"\0", b""):
        return []
    try:
        tools = tomli.loads(data.decode("utf-8-sig")).get("tool", {})
        return _section_rules(tools.get("syncguard", {}) if isinstance(tools, dict) else {})
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read the ignore rules in {path}: {not_utf8(error)}.") from None
    except tomli.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML, so its rules are unread: {error}") from None
    except ValueError as error:
        raise ValueError(f"In [tool.syncguard] of {path}: {error}") from None


def _section_rules(section: object) -> list[IgnoreRule]:
    """Return the rules of a `[tool.syncguard]` table."""
    if not isinstance(section, dict):
        raise ValueError(f"{section!r} is not a table. Write ignore = [...] under that heading.")
    if unknown := sorted(set(section) - {"ignore"}):
        raise ValueError(
            f"unknown key {unknown[0]!r}. Only 'ignore' is read here; "
            "pass other options to the guard."
        )
    entries = section.get("ignore", [])
    if not isinstance(entries, list):
        raise ValueError(
            f'ignore is {entries!r}, not a list. Write ignore = ["kind:file-pattern"], '
            "or one [[tool.syncguard.ignore]] table for each rule."
        )
    return [_table_rule(e) if isinstance(e, dict) else parse_rule(e) for e in entries]


def _table_rule(table: dict[str, object]) -> IgnoreRule:
    """Return the rule of one `[[tool.syncguard.ignore]]` table."""
    strings = all(isinstance(value, str) for value in table.values())
    if "kind" not in table or not strings or not set(table) <= set(_TABLE_KEYS):
        raise ValueError(
            f"Bad ignore table {table!r}: it needs the string 'kind', "
            "and may have the strings 'where' and 'reason', but nothing else."
        )
    return parse_rule(":".join(str(table[key]) for key in ("kind", "where") if key in table))


class Silencer:
    """A `Silencer` decides which findings are ignored, and remembers which rules were needed."""

    def __init__(self) -> None:
        self.rules: list[IgnoreRule] = []
        self.used: set[IgnoreRule] = set()

    def add(self, rules: Iterable[IgnoreRule]) -> None:
        self.rules = list(dict.fromkeys([*self.rules, *rules]))

    def silences(self, finding: Finding) -> bool:
        """Return whether a rule or a comment in the source ignores this finding."""
        matched = [rule for rule in self.rules if rule.matches(finding)]
        self.used.update(matched)
        return bool(matched) or finding.kind in commented_kinds(finding)

    def unused_rules(self) -> list[str]:
        return [rule.text for rule in self.rules if rule not in self.used]
