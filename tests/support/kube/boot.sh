#!/bin/sh
# PID 1 of a one-machine cluster, started by cluster.py in the folder of its tools.
# It ends when its input does, and the kernel then takes every process, mount and interface.
set -eu

# kubelet would rewrite these for the whole machine.
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    if [ -w "/proc/sys/$name" ]; then
        echo "/proc/sys/$name is writable, so no cluster may start here." >&2
        exit 1
    fi
done

for folder in /opt /run /tmp /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir /opt/kube /run/kube
mount --no-canonicalize --bind . /opt/kube
mount --make-rshared /
cd /run/kube
hostname machine
ip link set lo up
ip link add pods type bridge
ip address add 192.0.2.1/24 dev pods
ip link set pods up
ip route add default dev pods  # for the addresses of Services. It leads nowhere.
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
openssl genrsa -out accounts.key 2048
cat >config <<END
apiVersion: v1
kind: Config
current-context: it
contexts: [{name: it, context: {cluster: it, user: it}}]
clusters: [{name: it, cluster: {server: "https://192.0.2.1:6443", certificate-authority: apiserver.crt}}]
users: [{name: it, user: {token: "$token"}}]
END
mkdir cni
cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}}]}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/sandroom:pause"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {bin_dir = "/opt/kube/usr/lib/cni", conf_dir = "/run/kube/cni"}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
failSwapOn: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
resolvConf: ""
END

start() { "$@" >"/var/log/$1.log" 2>&1 & }
start containerd --config containerd.toml
start etcd --data-dir etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --advertise-address 192.0.2.1 \
    --service-cluster-ip-range 198.51.100.0/24 --token-auth-file tokens.csv --authorization-mode RBAC \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types InternalIP
(
    until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done
    start kube-controller-manager --kubeconfig config --leader-elect=false --secure-port 0 \
        --root-ca-file apiserver.crt --node-monitor-grace-period 1h
    start kube-scheduler --kubeconfig config --leader-elect=false --secure-port 0
    start kubelet --kubeconfig config --config kubelet.yaml --node-ip 192.0.2.1
    start kube-proxy --kubeconfig config --proxy-mode nftables --conntrack-max-per-core 0 \
        --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
) &
echo started
cat >/dev/null
