{{/* Short enough for a StatefulSet's revision label. */}}
{{- define "sandroom.name" -}}
{{- ternary .Release.Name (printf "%s-sandroom" .Release.Name) (contains "sandroom" .Release.Name) | trunc 44 | trimSuffix "-" }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "sandroom.selector" -}}
{app.kubernetes.io/name: sandroom, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{- define "sandroom.metadata" -}}
name: {{ include "sandroom.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{ include "sandroom.selector" . }}
{{- end }}

{{- define "sandroom.podMetadata" -}}
{{- $ := first . }}
{{- $inputs := list $.Values.store $.Values.accessKeyId $.Values.secretAccessKey }}
{{- if eq (last .) "node" }}{{ $inputs = concat $inputs (list $.Values.node.rates $.Values.node.mcpPolicy) }}{{ end -}}
labels: {{ include "sandroom.selector" . }}
annotations: {{ merge (dict "checksum/settings" (toJson $inputs | sha256sum)) (get $.Values (last .)).podAnnotations | toJson }}
{{- end }}

{{- define "sandroom.pod" -}}
{{- $own := get (first .).Values (last .) -}}
enableServiceLinks: false  # they could be taken for SANDROOM_* settings
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
imagePullSecrets: [{{ range (first .).Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ include "sandroom.selector" . }}
{{- end }}

{{- define "sandroom.image" -}}
image: "{{ required "Set image.repository to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes (list $ VARIABLE...). */}}
{{- define "sandroom.secrets" -}}
{{- $ := first . }}
{{- $logins := $.Values.existingSecret | default (printf "%s-logins" (include "sandroom.name" $)) }}
{{- $keys := $.Values.existingKeys | default (printf "%s-keys" (include "sandroom.name" $)) }}
{{- range rest . }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ ternary $keys $logins (regexMatch "^SANDROOM_.*_KEY$" .) | quote }}, key: {{ . }}}
{{- end }}
{{- end }}

{{/* For gateways and isolates. It meets the "restricted" Pod Security Standard. */}}
{{- define "sandroom.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
capabilities: {drop: [ALL]}
{{- end }}

{{/* For the other walls, which all start from a container of their own. */}}
{{- define "sandroom.makesContainers" -}}
runAsUser: 0  # only root can map a range of ids without a set-id program
runAsGroup: 0
readOnlyRootFilesystem: true
# The default profiles refuse pivot_root, mount and new user namespaces. Rooms have their own filter.
seccompProfile: {type: Unconfined}
appArmorProfile: {type: Unconfined}
capabilities:
  drop: [ALL]
  add:
    - SETUID  # to map the rooms' ids
    - SETGID
    - CHOWN  # to give cached roots and layers to those ids, and to read and remove them
    - DAC_OVERRIDE
    - FOWNER
    - SYS_ADMIN  # for sandroom.prepare alone, which gives both of these up
    - SETPCAP
{{- end }}

{{/*
The runtime covers parts of /proc, and the kernel then refuses a room a /proc of its own.
It also mounts the container's cgroups read-only, and rooms would then have no hard limits.
*/}}
{{- define "sandroom.prepare" -}}
mount -t proc -o nosuid,nodev,noexec proc /proc
for folder in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET |
    grep -E '/(cgroup|memory|pids|cpu|cpuacct|cpu,cpuacct)$'); do
  mount -o remount,bind,rw "$folder"
done
exec setpriv --no-new-privs --inh-caps=-all --bounding-set=-sys_admin,-setpcap sandroom "$@"
{{- end }}
