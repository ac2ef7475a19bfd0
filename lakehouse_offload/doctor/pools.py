"""The pools that scans use: their type, and what the user's caps allow in them."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lakehouse_offload.ceph.class_install import CLASS_NAME
from lakehouse_offload.ceph.connection import Connection
from lakehouse_offload.ceph.objects import ObjectName
from lakehouse_offload.doctor.findings import Finding
from lakehouse_offload.doctor.probes import DENIED, method_code, operation_code, unused_name
from lakehouse_offload.placement.copies import NAMESPACE as COPIES_NAMESPACE
from lakehouse_offload.placement.extent import SERVER_REMEDY
from lakehouse_offload.rowstore.objects import NAMESPACE as ROWS_NAMESPACE
from lakehouse_offload.settings import suggestion

_ERASURE_CODED = 3
_NEEDS = {
    "copies": ("r", "scan"),
    "row objects": ("r", "scan", "find_row"),
    "tables": ("r", "scan"),
}


@dataclass(frozen=True)
class Scope:
    """A namespace of a pool, and what is kept there."""

    pool: str
    namespace: str
    holds: Literal["copies", "row objects", "tables"]
    is_named: bool = True
    """False for a data pool that the doctor found by itself, which the user may not need."""


def pools_of(osd_map: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {pool["pool_name"]: pool for pool in osd_map["pools"]}


def scopes_of(
    osd_map: Mapping[str, Any], own_pool: str | None, named: Sequence[str]
) -> list[Scope]:
    scopes = []
    if own_pool:
        scopes.append(Scope(own_pool, COPIES_NAMESPACE, "copies"))
        scopes.append(Scope(own_pool, ROWS_NAMESPACE, "row objects"))
    for text in named:
        pool, _, namespace = text.strip().partition("/")
        scopes.append(Scope(pool, namespace, "tables"))
    if not named:
        for name, entry in pools_of(osd_map).items():
            uses = entry["application_metadata"]
            if "data" in uses.get("cephfs", ()) or name.endswith(".buckets.data"):
                scopes.append(Scope(name, "", "tables", is_named=False))
    return scopes


def pool_findings(
    connection: Connection,
    osd_map: Mapping[str, Any],
    scopes: Sequence[Scope],
    loaded_at: Mapping[Scope, ObjectName],
) -> Iterator[Finding]:
    """`loaded_at` has unused names on OSDs with the class, where a refusal can only mean caps."""
    pools = pools_of(osd_map)
    for name in dict.fromkeys(scope.pool for scope in scopes):
        within = [scope for scope in scopes if scope.pool == name]
        if name not in pools:
            fix = f"correct the name, or run `ceph osd pool create {name}`"
            yield Finding("failed", f"pool {name}", f"does not exist{suggestion(name, pools)}", fix)
            continue
        yield _type_finding(pools[name], within[0])
        if pools[name]["type"] != _ERASURE_CODED:
            rights = {scope: _rights(connection, scope, loaded_at.get(scope)) for scope in within}
            serves = any(
                all(found.get(need) for need in _NEEDS[s.holds]) for s, found in rights.items()
            )
            for scope, found in rights.items():
                yield _caps_finding(connection.user, scope, found, is_optional=serves)


def _type_finding(pool: Mapping[str, Any], scope: Scope) -> Finding:
    subject = f"pool {scope.pool}"
    if pool["type"] == _ERASURE_CODED:
        detail = "erasure-coded, and Ceph lets no class read from such a pool"
        if scope.holds != "tables":
            return Finding("failed", subject, detail, "set offload.pool to a replicated pool")
        fix = f"for tables on S3, {SERVER_REMEDY}; or run `lakehouse-offload copy` on its tables"
        return Finding("warning", subject, detail, fix)
    flags = pool["flags_names"].split(",")
    if "full" in flags:
        fix = "raise its quota" if "full_quota" in flags else "free some space, or add OSDs"
        return Finding("failed", subject, "full: scans work, but writes fail", fix)
    return Finding("ok", subject, f"replicated, size {pool['size']}")


def _rights(connection: Connection, scope: Scope, loaded: ObjectName | None) -> dict[str, bool]:
    """Return whether each right is granted. One that cannot be told is left out."""
    target = loaded or unused_name(scope.pool, scope.namespace)
    codes = {"r": operation_code(connection, target, lambda objects: objects.stat(target.name))}
    if codes["r"] == errno.ETIMEDOUT:
        return {}
    methods = ["scan", "find_row", "write_rows"] if scope.holds == "row objects" else ["scan"]
    if loaded:
        codes |= {method: method_code(connection, target, method) for method in methods}
    if scope.holds != "tables":
        codes["w"] = operation_code(connection, target, lambda io: io.remove_object(target.name))
    unknown = (errno.ETIMEDOUT, errno.EOPNOTSUPP)
    return {right: code not in DENIED for right, code in codes.items() if code not in unknown}


def _caps_finding(
    user: str, scope: Scope, rights: Mapping[str, bool], is_optional: bool
) -> Finding:
    where = f"pool={scope.pool}" + (f" namespace={scope.namespace}" if scope.namespace else "")
    subject = f"caps for {scope.holds} in {scope.pool}"
    needs = _NEEDS[scope.holds]
    if lacking := [need for need in needs if rights.get(need) is False]:
        grants = (need if need == "r" else f"class {CLASS_NAME} {need}" for need in lacking)
        caps = ", ".join(f"allow {grant} {where}" for grant in grants)
        return Finding(
            "failed"
            if scope.is_named and not (is_optional and scope.holds != "tables")
            else "warning",
            subject,
            f"{user} lacks {', '.join(lacking)}",
            f"add `{caps}` to its OSD caps (`ceph auth caps` replaces them, so repeat the others)",
        )
    if unknown := [need for need in needs if need not in rights]:
        detail = (
            f"cannot check {', '.join(unknown)} until an OSD of the pool answers with the class"
        )
        return Finding("warning", subject, detail)
    return Finding("ok", subject, ", ".join(right for right, granted in rights.items() if granted))
