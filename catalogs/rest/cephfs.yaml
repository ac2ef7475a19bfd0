# An Iceberg REST catalog. The server and its clients mount CephFS at the same path.
catalog:
  default:
    type: rest
    uri: "${REST_URI}"
    offload.ceph.conf: "${CEPH_CONF}"
    offload.ceph.user: "${CEPH_USER}"
    offload.ceph.keyring: "${CEPH_KEYRING}"
    offload.pool: "${POOL}"
