"""The keys of the Compose specification that are not honoured.

Any key that the reader does not take is refused. These tables only tell one from a typo, and let
it pass when it is false or empty, which asks for nothing.
"""

_DEVICE = "No room can have a device of the host's, such as a GPU."
_SHARED = "A room shares no namespace with the host or with another room."
_RESOLVER = "A room's own resolver answers its lookups. Use extra_hosts."
_NOT_OURS = "A project can use only the networks, volumes and files that are its own."

REASONS = {
    "privileged": "No room can be privileged.",
    "use_api_socket": "A room cannot have the Docker socket.",
    **dict.fromkeys(("devices", "device_cgroup_rules", "gpus"), _DEVICE),
    **dict.fromkeys(("pid", "uts", "userns_mode"), _SHARED),
    **dict.fromkeys(("dns", "dns_opt", "dns_search"), _RESOLVER),
    **dict.fromkeys(("external", "external_links", "driver_opts"), _NOT_OURS),
    "volumes_from": "This key is not supported. Name the volumes in each service.",
}

_OTHER_KEYS = """
    annotations attach blkio_config cgroup_parent cpu_count cpu_percent cpu_period cpu_quota
    cpu_rt_period cpu_rt_runtime cpuset credential_spec domainname isolation label_file
    mac_address mem_swappiness models oom_kill_disable oom_score_adj post_start pre_stop
    jobs pre_start provider pull_refresh_after storage_opt

    additional_contexts cache_to entitlements extra_hosts network no_cache provenance
    no_cache_filter platforms pull sbom secrets shm_size ssh tags ulimits

    generic_resources restart

    attachable aux_addresses enable_ipv6 gateway gw_priority interface_name ip_range ipv6_address
    link_local_ips options priority

    content environment format gid image mode recursive subpath template_driver uid"""
OTHER_KEYS = frozenset(_OTHER_KEYS.split())
