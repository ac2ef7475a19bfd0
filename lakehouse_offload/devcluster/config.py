"""The configuration file and the keys of a throwaway cluster."""

from collections.abc import Mapping
from pathlib import Path

GATEWAY = "client.rgw"

_GLOBAL = {
    "ms bind msgr1": "false",
    "auth allow insecure global id reclaim": "false",
    "osd crush chooseleaf type": "0",
    "osd pool default min size": "1",
    "osd pool default pg num": "4",
    "osd pool default pgp num": "4",
    "osd pool default pg autoscale mode": "off",
    "mon allow pool size one": "true",
    "mon allow pool delete": "true",
    "mon max pg per osd": "10000",
    "mon data avail crit": "1",
    "paxos propose interval": "0.01",
    "paxos min wait": "0.01",
    # All OSDs share one host. These move clients off a frozen OSD within seconds.
    "mon osd reporter subtree level": "osd",
    "mon osd min down reporters": "1",
    "mon osd adjust heartbeat grace": "false",
    "osd mon report interval": "1",
    "osd heartbeat interval": "1",
    "osd heartbeat grace": "3",
    # A busy or suspended machine must not make the cluster give up on its daemons.
    "osd max markdown count": "1000",
    "mds beacon grace": "3600",
    "mds session blocklist on timeout": "false",
}
_OSD = {
    "osd objectstore": "bluestore",
    "bluestore block create": "true",
    "bluestore block size": str(100 << 30),  # a sparse file
    "osd memory target": str(1 << 30),
    "osd class load list": "*",
    "osd client watch timeout": "3",  # a restarted gateway waits this long for its old self
}
_GATEWAY = {
    "rgw thread pool size": "32",
    "rgw enable lc threads": "false",
    "rgw enable quota threads": "false",
    "rgw run sync thread": "false",
    "rgw dynamic resharding": "false",
    "rgw gc max objs": "2",
    "rgw lc max objs": "2",
    "rgw num control oids": "1",
}


def configuration(
    home: Path,
    fsid: str,
    address: str,
    monitor_port: int,
    gateway_port: int,
    replicas: int,
    overrides: Mapping[str, str],
) -> str:
    """Return the text of ceph.conf, with every path under `home`."""
    daemon = {
        "public addr": address,
        "chdir": f"{home}/run",
        "pid file": f"{home}/run/$name.pid",
        "admin socket": f"{home}/run/$name.asok",
        "log file": f"{home}/log/$name.log",
    }
    sections = {
        "global": {
            "fsid": fsid,
            "mon host": f"[v2:{address}:{monitor_port}]",
            "keyring": f"{home}/keyring",
            "run dir": f"{home}/run",
            "crash dir": f"{home}/log",
            "osd pool default size": str(replicas),
            **_GLOBAL,
            **_GATEWAY,  # radosgw-admin must agree with the gateway
        },
        "mon": {
            **daemon,
            "public addr": f"v2:{address}:{monitor_port}",
            "mon data": f"{home}/daemons/$name",
            "mon cluster log file": f"{home}/log/cluster.log",
        },
        "osd": {
            **daemon,
            "cluster addr": address,
            "osd data": f"{home}/daemons/$name",
            "osd class dir": f"{home}/classes",
            **_OSD,
        },
        "mds": {**daemon, "mds data": f"{home}/daemons/$name"},
        "client": {"objecter tick interval": "0.5", "objecter timeout": "1"},
        GATEWAY: {
            **{key: value for key, value in daemon.items() if key != "public addr"},
            "rgw data": f"{home}/daemons/$name",
            "rgw frontends": f"beast endpoint={address}:{gateway_port}",
        },
    }
    for key, value in overrides.items():
        name = key.replace("_", " ")
        for options in sections.values():
            options.pop(name, None)
        sections["global"][name] = value
    return "".join(
        f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in options.items()) + "\n"
        for section, options in sections.items()
    )


def capabilities(osds: int) -> dict[str, dict[str, str]]:
    """Return each user of the cluster with its rights."""
    everything = dict.fromkeys(("mon", "mgr", "osd", "mds"), "allow *")
    osd = {"mon": "allow profile osd", "mgr": "allow profile osd", "osd": "allow *"}
    return {
        "mon.": {"mon": "allow *"},
        "client.admin": everything,
        "mds.a": {**everything, "mon": "allow profile mds"},
        GATEWAY: {"mon": "allow rw", "osd": "allow rwx"},
        **{f"osd.{number}": osd for number in range(osds)},
    }
