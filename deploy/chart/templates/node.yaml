{{- $it := list . "node" }}
{{- $name := printf "%s-node" (include "sandroom.name" .) }}
{{- $node := .Values.node }}
{{- $isolates := eq $node.wall "isolate" }}
{{- $resources := deepCopy $node.resources }}
{{- if eq $node.wall "microvm" }}
{{- $kvm := required "Set node.kvmResource to your device plug-in's name for /dev/kvm." $node.kvmResource }}
{{- $resources = merge $resources (dict "limits" (dict $kvm 1)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
spec:
  {{- if not $node.autoscaling.enabled }}
  replicas: {{ $node.replicas }}
  {{- end }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ include "sandroom.selector" $it }}
  template:
    metadata: {{- include "sandroom.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "sandroom.pod" $it | nindent 6 }}
      {{- with $node.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that the pause process reaps what closed rooms leave
      terminationGracePeriodSeconds: {{ add $node.drainSeconds $node.saveSeconds 30 }}
      {{- if $isolates }}
      # By default, each mount of a volume claim would open all its files to the group.
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      {{- end }}
      containers:
        - name: node
          {{- include "sandroom.image" . | nindent 10 }}
          securityContext: {{- include (ternary "sandroom.unprivileged" "sandroom.makesContainers" $isolates) . | nindent 12 }}
          {{- if not $isolates }}
          command:
            - sh
            - -ec
            - | {{- include "sandroom.prepare" . | nindent 14 }}
            - sh
          {{- end }}
          args:
            - node
            - "--host={{ .Values.listenOn }}"
            - --port=8710
            - --health-port=8711
            - --drain={{ int $node.drainSeconds }}
            - --save={{ int $node.saveSeconds }}
            {{- with .Values.previewUrl }}
            - {{ printf "--preview-url=%s" . | quote }}
            {{- end }}
            {{- if $node.rates }}
            - --rates=/etc/sandroom/rates.toml
            {{- end }}
            {{- if $node.mcpPolicy }}
            - --mcp-policy=/etc/sandroom/mcp-policy.toml
            {{- end }}
          env:
            {{- include "sandroom.secrets" (list . "SANDROOM_STORE" "SANDROOM_CLUSTER_KEY" "SANDROOM_SEAL_KEY") | indent 12 }}
            {{- if not $node.serviceAccountName }}
            {{- include "sandroom.secrets" (list . "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") | indent 12 }}
            {{- end }}
            - {name: SANDROOM_BUCKET, value: {{ required "Set bucket to http(s)://HOST:PORT/BUCKET." .Values.bucket | quote }}}
            - {name: SANDROOM_HOME, value: /var/lib/sandroom}
            - {name: SANDROOM_MAX_ROOMS, value: "{{ int $node.maxRooms }}"}
            - {name: SANDROOM_POOL, value: "{{ int $node.pool }}"}
            {{- if not $isolates }}
            - {name: SANDROOM_WALL, value: {{ $node.wall }}}
            {{- end }}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: node, containerPort: 8710}
            - {name: health, containerPort: 8711}
          startupProbe:
            httpGet: {path: /live, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:  # patient, because it cannot save its rooms if it hangs
            httpGet: {path: /live, port: health}
            timeoutSeconds: 10
            failureThreshold: 12
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/sandroom}
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /etc/sandroom}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: {{ $name }}}}
        {{- if not $node.volumeClaim }}
        - {name: home, emptyDir: {}}
        {{- end }}
  {{- with $node.volumeClaim }}
  volumeClaimTemplates:
    - {metadata: {name: home}, spec: {{ toJson . }}}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
data:
  rates.toml: {{ quote $node.rates }}
  mcp-policy.toml: {{ quote $node.mcpPolicy }}
---
apiVersion: v1
kind: Service
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  selector: {{ include "sandroom.selector" $it }}
  ports: [{name: node, port: 8710}]
