{{- if not .Values.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "sandroom.metadata" (list . "logins") | nindent 2 }}
data:
  SANDROOM_STORE: {{ required "Set existingSecret, or store to a PostgreSQL URL." .Values.store | b64enc | quote }}
  {{- if not .Values.node.serviceAccountName }}
  AWS_ACCESS_KEY_ID: {{ required "Set existingSecret, or accessKeyId." .Values.accessKeyId | b64enc | quote }}
  AWS_SECRET_ACCESS_KEY: {{ required "Set existingSecret, or secretAccessKey." .Values.secretAccessKey | b64enc | quote }}
  {{- end }}
{{- end }}
{{- if not .Values.existingKeys }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" (include "sandroom.name" .))).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "sandroom.metadata" (list . "keys") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # memory snapshots in the bucket are sealed with it
data:
  {{- range list "SANDROOM_CLUSTER_KEY" "SANDROOM_SEAL_KEY" }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
