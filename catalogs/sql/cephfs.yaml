# An Iceberg catalog in a SQL database, with tables on a CephFS mount.
catalog:
  default:
    type: sql
    uri: "${DATABASE_URI}"
    warehouse: "file://${CEPHFS_WAREHOUSE}"
    offload.ceph.conf: "${CEPH_CONF}"
    offload.ceph.user: "${CEPH_USER}"
    offload.ceph.keyring: "${CEPH_KEYRING}"
    offload.pool: "${POOL}"
