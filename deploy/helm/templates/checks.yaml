{{- /* Values that each fit the schema, but not each other. */ -}}
{{- $v := .Values -}}
{{- $external := or $v.redis.url $v.existingSecrets.redisUrl.name -}}
{{- if and $v.redis.bundled $external -}}
  {{- fail "an external Redis needs redis.bundled=false" -}}
{{- else if not (or $v.redis.bundled $external) -}}
  {{- fail "redis.bundled=false needs redis.url or existingSecrets.redisUrl.name" -}}
{{- end -}}
{{- range $v.gateway.env -}}
  {{- with get (dict "VLMESH_ALLOW_ANONYMOUS" "allowAnonymous" "VLMESH_ALLOWED_HOSTS" "gateway.settings.allowed-hosts") .name -}}
    {{- fail (printf "gateway.env has a variable that the chart sets: give %s" .) -}}
  {{- end -}}
{{- end -}}
{{- $integerCache := dig "settings" "kv-cache-dtype" "" $v.stage | toString | hasPrefix "int" -}}
{{- $notTorch := or $integerCache (ne ($v.stage.backend | default "torch") "torch") -}}
{{- if and (or $v.stage.gpu (gt (int $v.stage.tensorParallelSize) 1)) $notTorch -}}
  {{- fail "stage.gpu and stage.tensorParallelSize need the torch back end, so no integer kv-cache-dtype" -}}
{{- end -}}
{{- $served := dig "settings" "served-model-name" $v.model $v.gateway | toString -}}
{{- if hasKey ($v.loraModules | default dict) $served -}}
  {{- fail (printf "loraModules: %s is the model's own name; give the adapter another" $served) -}}
{{- end -}}
{{- if $v.encoder.shareStage0 -}}
  {{- if or (not $v.encoder.enabled) $v.encoder.gpu $v.encoder.image $v.encoder.autoscaling.enabled (gt (int $v.encoder.replicas) 1) -}}
    {{- fail "encoder.shareStage0 needs encoder.enabled, and leaves the encoder no gpu, image, replicas or autoscaling of its own" -}}
  {{- end -}}
{{- end -}}
{{- range $name := list "gateway" "tokenizer" "encoder" -}}
  {{- $own := get $v $name -}}
  {{- if and $own.autoscaling.enabled (lt (int $own.autoscaling.maxReplicas) (int $own.replicas)) -}}
    {{- fail (printf "%s.autoscaling.maxReplicas is below %s.replicas" $name $name) -}}
  {{- end -}}
{{- end -}}
{{- if and $v.modelCache.existingClaim (ne $v.modelCache.kind "shared") -}}
  {{- fail "modelCache.existingClaim needs modelCache.kind=shared" -}}
{{- end -}}
{{- if and $v.modelCache.setOwner (or $v.modelCache.offline (eq $v.modelCache.kind "pod")) -}}
  {{- fail "modelCache.setOwner needs modelCache.kind=shared or node, and not offline" -}}
{{- end -}}
{{- if and ($v.httpRoute).enabled (not ($v.httpRoute).parentRefs) -}}
  {{- fail "httpRoute.enabled needs httpRoute.parentRefs, as in [{name: my-gateway}]" -}}
{{- end -}}
{{- if and (eq (toString $v.mutualTls) "false") $v.existingSecrets.tls.name -}}
  {{- fail "mutualTls=false contradicts existingSecrets.tls" -}}
{{- end -}}
{{- if and $v.modelCache.offline (eq $v.modelCache.kind "pod") -}}
  {{- fail "modelCache.offline needs a cache that is full already: modelCache.kind=shared or node" -}}
{{- end -}}
