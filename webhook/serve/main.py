"""Starts the webhook: its certificate, its caches of policies and nodes, its status port and its routes."""

import functools
import logging
import pathlib
from wsgiref.types import WSGIApplication

from certs import controller, rotation
from gpuslice.api import objects
from gpuslice.k8s import informer, kube, resource_quotas
from gpuslice.server import addresses, healthz, worker, wsgi
from policies.cache import policy_informer
from webhook.mutate import attach_pods
from webhook.serve import attach_targets, card_cache, claim_reader, metrics, routes

log = logging.getLogger(__name__)


def run(
    *,
    listen: addresses.Address,
    health_listen: addresses.Address,
    tls_dir: pathlib.Path,
    api: kube.Client,
    namespace: str,
    self_signed: bool = False,
    runtime_class: str | None = None,
    holder_image: str | None = None,
    holder_arguments: tuple[str, ...] = (),
    block_scale_down: bool = False,
    migration: bool = False,
    claims: bool = False,
) -> None:
    """Serves until SIGTERM. Without a `holder_image`, attaching is off."""
    certificates = rotation.Rotation(tls_dir)
    wsgi.check_free(listen, health_listen)

    def build() -> WSGIApplication:
        if self_signed:
            controller.Controller(api, namespace, tls_dir).start()
        policies = policy_informer.follow(api, namespace)

        def not_ready() -> str | None:
            if not policies.synced.is_set():
                return f"the policies in namespace {namespace} have not been read yet"
            # Once is enough: while a watch lists again, what it knew still serves.
            unread.difference_update([what for what, event in synced.items() if event.is_set()])
            return f"the {min(unread)} have not been read yet" if unread else worker.stalled()

        cards = card_cache.CardCache()
        nodes = informer.Watch(api, "/api/v1/nodes", objects.Node, cards)
        quotas = resource_quotas.Quotas(api)
        synced = {"nodes": nodes.start().synced, "ResourceQuotas": quotas.watch.start().synced}
        unread = set(synced)
        target = functools.partial(attach_targets.read, api)
        attaching = attach_pods.Setup(target, cards.inventory, holder_image or "", holder_arguments)
        application = routes.create(
            lambda: policies.current,
            cards,
            policies.check,
            runtime_class,
            attaching=attaching if holder_image else None,
            block_scale_down=block_scale_down,
            migration=migration,
            quotas=quotas,
            claims=functools.partial(claim_reader.read, api) if claims else None,
        )
        page = metrics.page(lambda: policies.problems, certificates.expiry)
        healthz.serve(health_listen, not_ready, metrics_page=page)
        log.info("admitting pods at https://%s%s", listen, routes.PATH)
        return application

    wsgi.serve(build, listen, **certificates.gunicorn_settings())
