# Delta tables on a CephFS mount. They need no catalog: commands take their paths.
catalog:
  default:
    offload.ceph.conf: "${CEPH_CONF}"
    offload.ceph.user: "${CEPH_USER}"
    offload.ceph.keyring: "${CEPH_KEYRING}"
    offload.pool: "${POOL}"
