{{/* (root, key of existingSecrets, variable, key in the chart's own Secret) */}}
{{- define "vlmesh.secretVariable" -}}
{{- $existing := get (first .).Values.existingSecrets (index . 1) -}}
- name: {{ index . 2 }}
  valueFrom:
    secretKeyRef:
      name: {{ $existing.name | default (include "vlmesh.name" (first .)) | quote }}
      key: {{ ternary (last .) $existing.key (empty $existing.name) | quote }}
{{- end }}

{{/* The flags of one workload, as YAML. The ports are those that _pod.tpl declares. */}}
{{- define "vlmesh.settings" -}}
{{- $v := .root.Values -}}
{{- $s := dict "host" "0.0.0.0" "port" 50051 "metrics-port" 9090 "drain-timeout" $v.timeouts.drain -}}
{{- $s = merge $s (dict "model" $v.model "revision" $v.revision) -}}
{{- if eq .name "gateway" -}}
  {{- $s = set (omit $s "metrics-port" "model" "revision") "port" 8000 -}}
{{- else -}}
  {{- $_ := set $s "ready-once-joined" true -}}
{{- end -}}
{{- if eq .name "scheduler" -}}
  {{- $_ := set $s "pipeline-parallel-size" $v.stage.pipelineParallelSize -}}
  {{- $_ := set $s "recovery-timeout" $v.timeouts.recovery -}}
  {{- $_ := set $s "mesh-name" (include "vlmesh.mesh" .root) -}}
{{- else -}}
  {{- $_ := set $s "scheduler" (printf "%s-scheduler:50051" (include "vlmesh.name" .root)) -}}
{{- end -}}
{{- if has .values (list "stage" "encoder") -}}
  {{- $_ := set $s "device" (ternary "cpu" "cuda" (empty .gpus)) -}}
{{- end -}}
{{- if eq .values "stage" -}}
  {{- $s = merge $s (dict "tensor-parallel-size" $v.stage.tensorParallelSize "backend" $v.stage.backend) -}}
  {{- $adapters := list -}}
  {{- range $name, $path := $v.loraModules }}{{ $adapters = append $adapters (dict "name" $name "path" $path) }}{{ end -}}
  {{- with $adapters }}{{ $_ := set $s "lora-modules" . }}{{ end -}}
{{- end -}}
{{- if include "vlmesh.tlsSecret" .root -}}
  {{- $s = merge $s (dict "tls-ca" "/tls/ca.crt" "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") -}}
{{- end -}}
{{- $given := list $v.settings -}}
{{- if eq .name "stage-with-encoder" -}}
  {{- $s = merge $s (dict "encoder-port" 50052 "encoder-metrics-port" 9091) -}}
  {{- $given = append $given $v.encoder.settings -}}
{{- end -}}
{{- range append $given (get $v .values).settings -}}
  {{- range $flag, $value := . }}{{ $_ := set $s $flag $value }}{{ end -}}
{{- end -}}
{{- if include "vlmesh.makesCertificates" .root -}}
  {{- $_ := unset $s "tls-name" -}}
{{- end -}}
{{- if eq .name "gateway" -}}
  {{- $_ := set $s "allow-anonymous" (empty (include "vlmesh.keySource" .root)) -}}
  {{- $_ := set $s "allowed-hosts" (include "vlmesh.allowedHosts" .root) -}}
{{- end -}}
{{- toYaml $s -}}
{{- end }}

{{/* (a component's values): a process can read its CPU limit but not its request, and would take the whole node. */}}
{{- define "vlmesh.threads" -}}
{{- $resources := .resources | default dict -}}
{{- $given := false -}}
{{- range .env }}{{ $given = or $given (eq .name "VLMESH_THREADS") }}{{ end -}}
{{- if and ($resources.requests).cpu (not ($resources.limits).cpu) (not $given) }}
- name: VLMESH_THREADS
  valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}
{{- end }}
{{- end }}

{{/* Kubernetes expands $(NAME) in a value and reads $$ as $, so what a user wrote is escaped. */}}
{{- define "vlmesh.env" -}}
{{- $root := .root -}}
{{- $v := $root.Values -}}
- {name: HOME, value: /tmp}
- name: VLMESH_ADVERTISE_HOST
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- $settings := include "vlmesh.settings" . | fromYaml }}
{{- range $flag, $value := $settings }}
{{- with ternary $value (toJson $value) (kindIs "string" $value) }}
- {name: VLMESH_{{ $flag | upper | replace "-" "_" }}, value: {{ replace "$" "$$" . | toJson }}}
{{- end }}
{{- end }}
{{- if and (has .values (list "stage" "encoder")) (not $settings.threads) }}
{{- include "vlmesh.threads" (get $v .values) }}
{{- end }}
{{ include "vlmesh.secretVariable" (list $root "meshToken" "VLMESH_MESH_TOKEN" "mesh-token") }}
{{- if eq .name "gateway" }}
{{- with include "vlmesh.keyVariable" $root }}
{{ . }}
{{- end }}
{{- else }}
- {name: HF_HOME, value: /cache}
- {name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1"}
{{- if $v.modelCache.offline }}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}
{{- if or $v.global.HF_TOKEN $v.existingSecrets.hfToken.name }}
{{ include "vlmesh.secretVariable" (list $root "hfToken" "HF_TOKEN" "HF_TOKEN") }}
{{- end }}
{{- range $name := list "http_proxy" "https_proxy" "no_proxy" }}
{{- with get $v.global $name }}
- {name: {{ $name }}, value: {{ replace "$" "$$" . | toJson }}}
{{- end }}
{{- end }}
{{- end }}
{{- if and (eq .name "scheduler") $v.redis.bundled }}
{{ include "vlmesh.secretVariable" (list $root "redisPassword" "REDIS_PASSWORD" "redis-password") }}
{{- /* Kubernetes cannot percent-encode the password, so the image does that as it starts. */}}
- {name: VLMESH_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@{{ include "vlmesh.name" $root }}-redis:6379"}
{{- else if eq .name "scheduler" }}
{{ include "vlmesh.secretVariable" (list $root "redisUrl" "VLMESH_REDIS_URL" "redis-url") }}
{{- end }}
{{- end }}
