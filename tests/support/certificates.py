"""A certificate authority of the test's own."""

import trustme


def tls_files(folder, name="vlmesh", ca=None):
    """The values of --tls-ca, --tls-cert and --tls-key."""
    ca = ca or trustme.CA()
    leaf = ca.issue_cert(name)
    folder.mkdir(exist_ok=True)
    blobs = {"tls_ca": ca.cert_pem, "tls_cert": leaf.cert_chain_pems[0], "tls_key": leaf.private_key_pem}
    for field, blob in blobs.items():
        blob.write_to_path(folder / f"{field}.pem")
    return {field: folder / f"{field}.pem" for field in blobs}
