{{- $it := list . "gateway" }}
{{- $name := printf "%s-gateway" (include "sandroom.name" .) }}
{{- $gateway := .Values.gateway }}
{{- $local := printf "%s.%s" $name .Release.Namespace }}
{{- $names := list $name $local (printf "%s.svc" $local) (printf "%s.svc.cluster.local" $local) .Values.ingress.host }}
{{- $health := dict "path" "/health" "port" "api" "scheme" (ternary "HTTP" "HTTPS" (empty $gateway.tlsSecret)) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  selector:
    matchLabels: {{ include "sandroom.selector" $it }}
  template:
    metadata: {{- include "sandroom.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "sandroom.pod" $it | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 15 }}
      containers:
        - name: gateway
          {{- include "sandroom.image" . | nindent 10 }}
          securityContext: {{- include "sandroom.unprivileged" . | nindent 12 }}
          args:
            - gateway
            - "--host={{ .Values.listenOn }}"
            - --port=8700
            - --selector=app.kubernetes.io/name=sandroom,app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=node
            - --drain={{ int $gateway.drainSeconds }}
            {{- range concat $names $gateway.hostnames | compact }}
            - {{ printf "--hostname=%s" . | quote }}
            {{- end }}
            {{- range $gateway.origins }}
            - {{ printf "--origin=%s" . | quote }}
            {{- end }}
            {{- with .Values.previewUrl }}
            - {{ printf "--preview-url=%s" . | quote }}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/etc/sandroom/tls.crt
            - --tls-key=/etc/sandroom/tls.key
            {{- end }}
          env:
            {{- include "sandroom.secrets" (list . "SANDROOM_STORE" "SANDROOM_CLUSTER_KEY") | indent 12 }}
            {{- range $gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: api, containerPort: 8700}]
          startupProbe: {tcpSocket: {port: api}, periodSeconds: 1, failureThreshold: 300}
          readinessProbe: {httpGet: {{ toJson $health }}, periodSeconds: 2, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: api}, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # until the Service has stopped sending it clients
          resources: {{ toJson $gateway.resources }}
          {{- with $gateway.tlsSecret }}
          volumeMounts: [{name: tls, mountPath: /etc/sandroom}]
      volumes: [{name: tls, secret: {secretName: {{ quote . }}}}]
          {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: ClientIP  # an RPC session can be resumed only at its own gateway
  selector: {{ include "sandroom.selector" $it }}
  ports: [{name: api, port: {{ .Values.service.port }}, targetPort: api}]
{{- with .Values.ingress }}
{{- if .host }}
{{- $hosts := list .host (regexFind "\\*\\.[^:/]+" $.Values.previewUrl) | compact }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "sandroom.metadata" $it | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls: [{secretName: {{ quote . }}, hosts: {{ toJson $hosts }}}]
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: api}}}}
    {{- end }}
{{- end }}
{{- end }}
