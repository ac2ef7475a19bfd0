# An Iceberg catalog in AWS Glue, with tables on a CephFS mount.
catalog:
  default:
    type: glue
    glue.endpoint: "${GLUE_ENDPOINT}"
    glue.region: "${GLUE_REGION}"
    glue.access-key-id: "${GLUE_ACCESS_KEY}"
    glue.secret-access-key: "${GLUE_SECRET_KEY}"
    warehouse: "file://${CEPHFS_WAREHOUSE}"
    offload.ceph.conf: "${CEPH_CONF}"
    offload.ceph.user: "${CEPH_USER}"
    offload.ceph.keyring: "${CEPH_KEYRING}"
    offload.pool: "${POOL}"
