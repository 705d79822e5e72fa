//! Exports a publish span for each event that carries a trace context, over OTLP/HTTP.
//!
//! The record keeps its own `traceparent`. Spans leave through a bounded queue and a thread of their
//! own, and none are made for a while after an export has failed, so a collector cannot slow the relay.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{SpanBuilder, SpanContext, SpanKind, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use outboxd_engine::Tracer;
use outboxd_router::Record;
use parking_lot::Mutex;

const PAUSE: Duration = Duration::from_secs(30);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Events in flight beyond this many get no span. The export queue holds no more by default.
const MAX_OPEN_SPANS: usize = 2048;
const MAX_ID_BYTES: usize = 256;

pub(crate) struct Traces {
    provider: SdkTracerProvider,
    pause: Pause,
}

impl Traces {
    /// `None` unless the standard `OTEL_*` variables ask for traces. A mistake in them stops only the spans.
    pub(crate) fn from_environment() -> Option<Self> {
        let variable =
            |name: &str| std::env::var(format!("OTEL_{name}")).ok().filter(|value| !value.is_empty());
        let otlp = |name| {
            variable(&format!("EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("EXPORTER_OTLP_{name}")))
        };
        let wanted = variable("TRACES_EXPORTER")
            .map_or(otlp("ENDPOINT").is_some(), |names| names.split(',').any(|name| name.trim() == "otlp"));
        if !wanted || variable("SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return None;
        }
        let spoken = otlp("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf");
        // The library's errors quote the endpoint, which may hold a password.
        let Some(otlp) =
            opentelemetry_otlp::SpanExporter::builder().with_http().build().ok().filter(|_| spoken)
        else {
            tracing::warn!(
                "no spans are exported: OTEL_EXPORTER_OTLP_* must give a URL, the protocol http/protobuf and no compression"
            );
            return None;
        };
        let mut resource = Resource::builder();
        let attributes = variable("RESOURCE_ATTRIBUTES").unwrap_or_default();
        if variable("SERVICE_NAME").is_none() && !attributes.contains("service.name") {
            resource = resource.with_service_name("outboxd");
        }
        let pause = Pause::default();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Exporter { otlp, pause: pause.clone() })
            .with_resource(resource.build())
            .build();
        Some(Self { provider, pause })
    }

    pub(crate) fn tracer(&self) -> Arc<dyn Tracer> {
        Arc::new(PublishSpans {
            tracer: Arc::new(self.provider.tracer("outboxd")),
            pause: self.pause.clone(),
        })
    }

    /// Sends the last spans, unless the collector is slow to take them.
    pub(crate) fn flush(self) {
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// When an export last failed.
#[derive(Debug, Clone, Default)]
struct Pause(Arc<Mutex<Option<Instant>>>);

impl Pause {
    fn begin(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    fn is_on(&self) -> bool {
        self.0.lock().is_some_and(|since| since.elapsed() < PAUSE)
    }
}

#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    pause: Pause,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        if !self.pause.is_on() && self.otlp.export(batch).await.is_err() {
            tracing::warn!(
                "the collector did not take the spans, so none are made for {PAUSE:?}; check OTEL_EXPORTER_OTLP_ENDPOINT"
            );
            self.pause.begin();
        }
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

struct PublishSpans {
    /// Each open span holds a reference, which also counts them.
    tracer: Arc<SdkTracer>,
    pause: Pause,
}

impl Tracer for PublishSpans {
    fn begin(&self, record: &Record<'_>) -> Option<Box<dyn Send>> {
        let headers = Headers(&record.headers);
        headers
            .get("traceparent")
            .filter(|_| Arc::strong_count(&self.tracer) <= MAX_OPEN_SPANS && !self.pause.is_on())?;
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        Some(Box::new(OpenSpan {
            parent: Some(parent.span().span_context().clone()).filter(SpanContext::is_valid)?,
            tracer: self.tracer.clone(),
            topic: record.topic.to_owned(),
            id: String::from_utf8_lossy(&record.id[..record.id.len().min(MAX_ID_BYTES)]).into_owned(),
            started: SystemTime::now(),
        }))
    }
}

/// Far smaller than the span that it becomes when it is dropped.
struct OpenSpan {
    tracer: Arc<SdkTracer>,
    parent: SpanContext,
    topic: String,
    id: String,
    started: SystemTime,
}

impl Drop for OpenSpan {
    fn drop(&mut self) {
        SpanBuilder::from_name(format!("publish {}", self.topic))
            .with_kind(SpanKind::Producer)
            .with_start_time(self.started)
            .with_attributes([
                KeyValue::new("messaging.system", "kafka"),
                KeyValue::new("messaging.operation.name", "publish"),
                KeyValue::new("messaging.operation.type", "send"),
                KeyValue::new("messaging.destination.name", std::mem::take(&mut self.topic)),
                KeyValue::new("messaging.message.id", std::mem::take(&mut self.id)),
            ])
            .start_with_context(&*self.tracer, &Context::new().with_remote_span_context(self.parent.clone()));
    }
}

struct Headers<'a>(&'a [(&'a str, Option<&'a [u8]>)]);

impl Extractor for Headers<'_> {
    fn get(&self, wanted: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(name, _)| *name == wanted)?;
        str::from_utf8((*value)?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }
}
