//! The service behind `bellglass serve`, which keeps sandboxes for many tenants on one host.
//!
//! Every front calls the [`SandboxService`], and gets a [`ServiceError`] back. No HTTP is known
//! here, and the SQL is in `bellglass-database`.
//!
//! ```text
//! service → registry → handle → each sandbox's owner, in bellglass-lifecycle → backend
//!         → templates                                                            │
//!         → node: database, admission, disk, policies, pools, log export  ←──────┘
//! ```
//!
//! A change runs to its end, whether or not its caller is still there. Queries, and checks that
//! must hold until a write, run one at a time on the node's store thread.

mod admission;
mod announce;
mod backend;
mod bases;
mod disk;
mod error;
mod grants;
mod handle;
mod home_lock;
mod idle;
mod leftovers;
mod mounts;
mod node;
mod options;
mod pool;
mod quarantine;
mod record;
mod recovery;
mod registry;
mod retention;
mod running;
mod samples;
mod service;
mod service_owner;
mod session;
mod templates;
mod upkeep;
mod usage;
mod util;

pub use bellglass_database::builds::{BuildRecord, BuildShape, BuildStatus};
pub use bellglass_database::secrets::Secret;
pub use bellglass_database::tags::{DEFAULT_TAG, Tag};
pub use bellglass_database::templates::TemplateRecord;
pub use bellglass_database::volumes::Volume;
use bellglass_database::{self as database, template_paths};
pub use bellglass_database::{Creation, Project};

pub use self::error::{ServiceError, ServiceResult};
pub use self::grants::{EgressProxy, Headers, NetworkOverrides, PortOptions};
pub use self::handle::SandboxHandle;
pub use self::home_lock::{HomeLock, url_of};
pub use self::options::{Options, PoolOptions, WarmPool};
pub use self::pool::PoolSummary;
pub use self::record::SandboxRecord;
pub use self::running::{InUse, RunningSandbox};
pub use self::samples::UsageSample;
pub use self::service::create::{Attempt, CreateRequest, Lifecycle};
pub use self::service::logs::LogCatalog;
pub use self::service::secrets::{NewSecret, SecretVersion};
pub use self::service::volumes::VolumeCaller;
pub use self::service::{Caller, SandboxService};
pub use self::session::Session;
pub use self::templates::builds::{BuildBase, BuildProgress, NewBuild};
pub use self::templates::details::TemplateDetails;
pub use self::templates::files::remove_project;
pub use self::templates::snapshots::TaggedSnapshot;
pub use self::templates::tags::Assignment;
pub use self::templates::uploads::{SharedArchive, Upload, UploadGrant, UploadOffer};
pub use self::util::{constant_time_eq, random_hex};
