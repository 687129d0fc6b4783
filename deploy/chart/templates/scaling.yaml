{{- range $component, $kind := dict "node" "StatefulSet" "gateway" "Deployment" }}
{{- $it := list $ $component }}
{{- $own := get $.Values $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "sandroom.selector" $it }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $kind }}, name: {{ include "sandroom.name" $ }}-{{ $component }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    {{- range $resource, $percent := $own.autoscaling.utilization }}
    - type: Resource
      resource: {name: {{ $resource }}, target: {type: Utilization, averageUtilization: {{ $percent }}}}
    {{- end }}
  behavior:
    scaleDown:  # one at a time, each with time to drain
      policies: [{type: Pods, value: 1, periodSeconds: {{ max 60 (min 1800 $own.drainSeconds) }}}]
{{- end }}
{{- end }}
