"""`make manifests`"""

from deploy import manifests

if __name__ == "__main__":
    for name, tls_mode in manifests.TLS_MODES.items():
        (manifests.DIRECTORY / name).write_text(manifests.render(tls_mode))
