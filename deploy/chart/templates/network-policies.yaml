{{- if .Values.networkPolicy.enabled }}
{{- $dns := "{ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]}" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandroom.metadata" (list . "node") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "sandroom.selector" (list . "node") }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "sandroom.selector" (list . "gateway") }}
      ports: [{port: node}]
  egress:
    - {{ $dns }}
    - to:  # public addresses, for what the rooms' own rules allow
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- range .Values.networkPolicy.backends }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandroom.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "sandroom.selector" (list . "gateway") }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: api}]
  egress:
    - {{ $dns }}
    # The Kubernetes API, which no selector can name. A policy sees its own port, not its Service's.
    - ports: [{{ range .Values.networkPolicy.apiServerPorts }}{port: {{ int . }}}, {{ end }}]
    - to:
        - podSelector:
            matchLabels: {{ include "sandroom.selector" (list . "node") }}
      ports: [{port: node}]
    {{- range .Values.networkPolicy.backends }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
